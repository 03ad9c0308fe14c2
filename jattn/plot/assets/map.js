// The open head's map: drawing, zoom, pan and pointing.

import { drawAxes, MARGIN } from "./axes.js";
import { drawCells, drawTopWeights } from "./cells.js";
import { keyCount, keyTokens, queryCount, queryTokens } from "./data.js";
import { clamp } from "./format.js";
import { AxisView } from "./viewport.js";

const SHARP_BLOCK = 5; // pixels: merged cells this large get the top weights drawn over them
const PAN_KEYS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const ZOOM_KEYS = { "+": 2, "=": 2, "-": 0.5, 0: 0 };

export class AttentionMap {
  /** `onPoint` gets a cell or null, and the event; `onPick` gets a cell. */
  constructor(canvas, { onPoint, onPick, onMove }) {
    Object.assign(this, { canvas, onPoint, onPick, onMove, zoom: 1 });
    this.views = [new AxisView(queryCount), new AxisView(keyCount)];
    this.picture = document.createElement("canvas"); // all but the marks, which change more often
    new ResizeObserver(onMove).observe(canvas);
    this.listenToPointer();
    canvas.addEventListener("dblclick", (event) => this.zoomBy(3, this.fractions(event)));
    canvas.addEventListener("keydown", (event) => this.press(event));
    canvas.addEventListener("wheel", (event) => this.scroll(event), { passive: false });
  }

  listenToPointer() {
    let drag = null;
    this.canvas.addEventListener("pointerdown", (event) => {
      drag = { at: this.fractions(event), x: event.clientX, y: event.clientY, moved: false };
      this.canvas.setPointerCapture(event.pointerId);
    });
    this.canvas.addEventListener("pointermove", (event) => {
      if (drag) drag.moved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > 3;
      if (!drag?.moved) return this.onPoint(this.cellAt(event), event);
      const at = this.fractions(event);
      this.panBy(at.map((fraction, axis) => drag.at[axis] - fraction));
      drag.at = at;
    });
    this.canvas.addEventListener("pointerup", (event) => {
      if (drag && !drag.moved && this.cellAt(event)) this.onPick(this.cellAt(event));
      drag = null;
    });
    this.canvas.addEventListener("pointerleave", () => {
      drag = null;
      this.onPoint(null);
    });
  }

  scroll(event) {
    // Where there is a notebook or a page to scroll, the wheel is the map's only when asked.
    const alone = window === window.parent && document.body.scrollHeight <= window.innerHeight;
    if (!(alone || event.ctrlKey || document.activeElement === this.canvas)) return;
    event.preventDefault();
    this.zoomBy(2 ** (-clamp(event.deltaY, -120, 120) / 200), this.fractions(event));
    this.onPoint(this.cellAt(event), event);
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in PAN_KEYS) this.panBy(PAN_KEYS[event.key].map((sign) => sign / 5));
    else if (event.key in ZOOM_KEYS) this.zoomBy(ZOOM_KEYS[event.key]);
    else return;
    event.preventDefault();
  }

  /** Zooms about `anchor`, fractions of the view, or else onto the marked cell if it is in view. */
  zoomBy(factor, anchor) {
    const largest = Math.max(...this.views.map((view) => view.largestZoom));
    this.zoom = clamp(this.zoom * factor, 1, largest);
    const toMark = !anchor && this.views.every((view, axis) => view.shows(this.marked?.[axis]));
    for (const [axis, view] of this.views.entries()) {
      view.zoomTo(this.zoom, anchor?.[axis] ?? 0.5);
      if (toMark) view.centerOn(this.marked[axis]);
    }
    this.canvas.classList.toggle("zoomed", this.zoom > 1);
    this.onMove();
  }

  panBy(fractions) {
    for (const [axis, view] of this.views.entries()) view.panBy(fractions[axis]);
    this.onPoint(null);
    this.onMove();
  }

  reveal(cell) {
    for (const [axis, token] of cell.entries()) this.views[axis].reveal(token);
    this.onMove();
  }

  fractions(event) {
    const { left, top, width, height } = this.layOut();
    return [(event.offsetY - top) / height, (event.offsetX - left) / width];
  }

  cellAt(event) {
    const at = this.fractions(event);
    const inside = at.every((fraction) => fraction >= 0 && fraction < 1);
    return inside ? this.views.map((view, axis) => view.tokenAt(at[axis])) : null;
  }

  /** Where the cells go. `token` is one token's height and width; `x` and `y` place a position. */
  layOut() {
    let width = Math.max(1, this.canvas.clientWidth - MARGIN.left - MARGIN.right);
    let height = Math.max(1, this.canvas.clientHeight - MARGIN.top - MARGIN.bottom);
    if (queryCount === keyCount) width = height = Math.min(width, height);
    const [rows, columns] = this.views;
    return {
      ...MARGIN,
      width,
      height,
      views: this.views,
      token: [height / rows.span, width / columns.span],
      x: (key) => MARGIN.left + columns.fractionOf(key) * width,
      y: (query) => MARGIN.top + rows.fractionOf(query) * height,
    };
  }

  begin(canvas) {
    canvas.width = Math.max(1, Math.round(this.canvas.clientWidth * devicePixelRatio));
    canvas.height = Math.max(1, Math.round(this.canvas.clientHeight * devicePixelRatio));
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui, sans-serif";
    context.textBaseline = "middle";
    return context;
  }

  drawPicture(head, stage, scale) {
    const [context, plot] = [this.begin(this.picture), this.layOut()];
    const style = getComputedStyle(this.canvas);
    context.fillStyle = style.color;
    drawAxes(context, plot, queryTokens, keyTokens);
    clipTo(context, plot);
    context.fillStyle = style.borderTopColor;
    context.fill();
    const sharp =
      head.map.merged &&
      this.zoom > 1 &&
      plot.token.every((size, axis) => size >= 1 && size * head.map.block[axis] >= SHARP_BLOCK);
    drawCells(context, plot, head.map, stage, sharp ? scale.faded : scale);
    if (sharp) drawTopWeights(context, plot, head, scale);
  }

  /** Shows the picture, with the query's row and the cell of `key` outlined. */
  drawMarks(query, key) {
    const [context, plot] = [this.begin(this.canvas), this.layOut()];
    this.marked = [query, key];
    context.drawImage(this.picture, 0, 0, this.canvas.clientWidth, this.canvas.clientHeight);
    context.strokeStyle = getComputedStyle(this.canvas).caretColor;
    clipTo(context, plot);
    const [height, width] = plot.token.map((size) => Math.max(size, 3) + 1);
    const [top, left] = [plot.y(query + 0.5) - height / 2, plot.x(key + 0.5) - width / 2];
    context.strokeRect(plot.left - 1, top, plot.width + 2, height);
    context.lineWidth = 2;
    context.strokeRect(left, top, width, height);
  }
}

function clipTo(context, { left, top, width, height }) {
  context.beginPath();
  context.rect(left, top, width, height);
  context.clip();
}

// The open head's map: what is in view, what is under the pointer, and their drawing.

import { drawAxes, MARGIN } from "./axes.js";
import { drawCells } from "./cells.js";
import { keyCount, keyTokens, queryCount, queryTokens } from "./data.js";
import { clamp } from "./format.js";
import { listenToGestures } from "./gestures.js";
import { AxisView } from "./viewport.js";

const PAN_KEYS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const ZOOM_KEYS = { "+": 2, "=": 2, "-": 0.5, 0: 0 };

export class AttentionMap {
  /** `onPoint` gets a point in the window or null, and `onPick` a cell and its point. */
  constructor(canvas, { onPoint, onPick, onMove }) {
    Object.assign(this, { canvas, onMove, zoom: 1 });
    this.views = [new AxisView(queryCount), new AxisView(keyCount)];
    this.picture = document.createElement("canvas"); // all but the marks, which change more often
    new ResizeObserver(onMove).observe(canvas);
    canvas.addEventListener("keydown", (event) => this.press(event));
    listenToGestures(canvas, {
      point: onPoint,
      pick: (at) => this.cellUnder(at) && onPick(this.cellUnder(at), at),
      zoom: (factor, at) => this.zoomBy(factor, this.fractions(at)),
      drag: (from, to) => {
        const [before, after] = [this.fractions(from), this.fractions(to)];
        this.panBy(before.map((fraction, axis) => fraction - after[axis]));
      },
    });
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in PAN_KEYS) this.panBy(PAN_KEYS[event.key].map((sign) => sign / 5));
    else if (event.key in ZOOM_KEYS) this.zoomBy(ZOOM_KEYS[event.key], this.pointedAt);
    else return;
    event.preventDefault();
  }

  /**
   * Zooms about `anchor`, fractions of the view, or else onto the marked cell if it is in view.
   * Returns whether the zoom changed.
   */
  zoomBy(factor, anchor) {
    const before = this.zoom;
    const largest = Math.max(...this.views.map((view) => view.largestZoom));
    this.zoom = clamp(this.zoom * factor, 1, largest);
    const toMark = !anchor && this.views.every((view, axis) => view.shows(this.marked?.[axis]));
    for (const [axis, view] of this.views.entries()) {
      view.zoomTo(this.zoom, anchor?.[axis] ?? 0.5);
      if (toMark) view.centerOn(this.marked[axis]);
    }
    this.canvas.classList.toggle("zoomed", this.zoom > 1);
    this.onMove();
    return this.zoom !== before;
  }

  panBy(fractions) {
    for (const [axis, view] of this.views.entries()) view.panBy(fractions[axis]);
    this.onMove();
  }

  reveal(cell) {
    for (const [axis, token] of cell.entries()) this.views[axis].reveal(token);
    this.onMove();
  }

  /** Where a point of the window lies in the view, down and across. */
  fractions({ x, y }) {
    const { left, top, width, height } = this.layOut();
    const box = this.canvas.getBoundingClientRect();
    return [(y - box.top - top) / height, (x - box.left - left) / width];
  }

  cellUnder(point) {
    const at = this.fractions(point);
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
      zoomed: this.zoom > 1,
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
    drawCells(context, plot, head, stage, scale);
    context.globalCompositeOperation = "destination-over"; // blank is what has been left clear
    context.fillStyle = style.borderTopColor;
    context.fillRect(plot.left, plot.top, plot.width, plot.height);
  }

  /** Shows the picture with a cell and its row outlined. `pointer` is given if it is on that cell. */
  drawMarks([query, key], pointer) {
    const [context, plot] = [this.begin(this.canvas), this.layOut()];
    this.marked = [query, key];
    this.pointedAt = pointer && this.fractions(pointer);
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

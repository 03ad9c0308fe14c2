// The thumbnails of all heads, and their order.

import { cellImage, putImage } from "./cells.js";
import { data, heads, unpackMap } from "./data.js";
import { clamp, element, formatNumber, scrollWithin } from "./format.js";

export const MEASURES = {
  entropy: "entropy",
  first: "first key",
  previous: "previous token ≥", // these two count only the listed keys
  induction: "induction ≥",
};

/** Each order's label, measure and sign. */
export const ORDERS = [
  ["layer"],
  ["entropy, lowest first", "entropy", 1],
  ["entropy, highest first", "entropy", -1],
  ["weight on the first key", "first", -1],
  ["weight on the previous token", "previous", -1],
  ["induction", "induction", -1],
].filter(([, measure]) => !measure || measure in heads[0].measures);

const MOST_COLUMNS = 12;
const FEW_CELLS = 32; // a thumbnail of so few would be blurred by scaling it up

export class Gallery {
  constructor(container, onOpen) {
    Object.assign(this, { container, onOpen, current: heads[0], inView: new Set(), unpainted: 0 });
    this.buttons = new Map(heads.map((head) => [head, this.makeButton(head)]));
    const headOf = new Map([...this.buttons].map(([head, button]) => [button, head]));
    // Only the thumbnails in view are unpacked and painted.
    const observer = new IntersectionObserver(
      (entries) => {
        for (const { target, isIntersecting } of entries) {
          this.inView[isIntersecting ? "add" : "delete"](headOf.get(target));
          if (isIntersecting) this.paint(headOf.get(target));
        }
      },
      { root: container, rootMargin: "200px" },
    );
    for (const button of this.buttons.values()) observer.observe(button);
    const most = Math.max(...data.layers.map((layer) => layer.heads));
    const rows = Math.ceil(most / MOST_COLUMNS);
    container.style.setProperty("--columns", Math.ceil(most / rows));
    container.style.setProperty("--thumbnail", heads.length > 4 * MOST_COLUMNS ? "42px" : "64px");
    if (Math.max(...heads[0].thumbnail.shape) <= FEW_CELLS) {
      container.style.setProperty("--rendering", "pixelated");
    }
    container.addEventListener("keydown", (event) => this.press(event));
  }

  makeButton(head) {
    const button = element("button", "thumbnail", element("canvas"), element("span"));
    Object.assign(button, { title: head.name, ariaLabel: head.name, tabIndex: -1 });
    button.addEventListener("click", () => this.onOpen(head, true));
    return button;
  }

  async paint(head) {
    this.unpainted++;
    this.container.ariaBusy = "true";
    const map = await unpackMap(head, head.thumbnail);
    const [rows, columns] = map.shape.map((length) => [0, length]);
    const image = cellImage(map, "weights", this.scaleFor(map.arrays.weights), rows, columns);
    putImage(this.buttons.get(head).firstChild, image);
    this.container.ariaBusy = String(--this.unpainted > 0);
  }

  /** `scaleFor` gives the colour scale for a thumbnail's weights. */
  recolor(scaleFor) {
    this.scaleFor = scaleFor;
    for (const head of this.inView) this.paint(head);
  }

  /** Sorting by a measure also opens the head that comes first. */
  sort([, measure, sign]) {
    // A head whose measure is NaN comes first: it is the one to look at.
    const rank = ({ measures }) => (measures[measure] === null ? -1e9 : sign * measures[measure]);
    this.order = measure ? heads.toSorted((a, b) => rank(a) - rank(b)) : heads;
    const layerClass = data.layers.length > 1 ? "layer" : "layer flowing";
    const groups = measure
      ? [element("div", "layer flowing")]
      : data.layers.map(({ name }) => element("div", layerClass, element("h2", "", name)));
    for (const head of this.order) {
      const button = this.buttons.get(head);
      const caption = measure || data.layers.length === 1 ? [element("b", "", head.shortName)] : [];
      if (measure) caption.push(formatNumber(head.measures[measure]));
      button.lastChild.replaceChildren(...caption);
      groups[measure ? 0 : head.layerIndex].append(button);
    }
    this.container.replaceChildren(...groups);
    this.container.scrollTop = 0;
    this.onOpen(measure ? this.order[0] : this.current, false);
  }

  mark(head) {
    const hadFocus = this.container.contains(document.activeElement);
    Object.assign(this.buttons.get(this.current), { ariaCurrent: null, tabIndex: -1 });
    const button = Object.assign(this.buttons.get(head), { ariaCurrent: "true", tabIndex: 0 });
    this.current = head;
    if (hadFocus) button.focus({ preventScroll: true });
    scrollWithin(this.container, button);
  }

  step(count) {
    const index = clamp(this.order.indexOf(this.current) + count, 0, heads.length - 1);
    this.onOpen(this.order[index], false);
  }

  press(event) {
    const { parentElement } = this.buttons.get(this.current);
    const columns = getComputedStyle(parentElement).gridTemplateColumns.split(" ").length;
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
    Object.assign(steps, { Home: -Infinity, End: Infinity });
    if (!(event.key in steps)) return;
    event.preventDefault();
    this.step(steps[event.key]);
  }
}

// A text, token by token, which can be coloured and pointed at.

import { cssColor, inkOn } from "./colors.js";
import { clamp, element, scrollWithin } from "./format.js";
import { directionOf, gapsOf, inText } from "./tokens.js";

const PASSAGE = 400; // tokens; a passage ends at the next line break, or at five times as many

export class TokenText {
  constructor(container, tokens, length) {
    Object.assign(this, { container, colored: [], marks: {}, spans: [] });
    const gapAfter = gapsOf(tokens);
    container.dir = directionOf(tokens?.slice(0, 5 * PASSAGE).join("") ?? "") ?? "ltr";
    container.classList.toggle("long", length > 10 * PASSAGE);
    let passage = null;
    for (let index = 0, size = 0; index < length; index++, size++) {
      const endsLine = tokens?.[index - 1]?.endsWith("\n");
      if (!passage || size >= (endsLine ? PASSAGE : 5 * PASSAGE)) {
        passage = container.appendChild(element("div", "passage"));
        size = 0;
      }
      const span = element("span", "", tokens ? inText(tokens[index]) : String(index));
      span.position = index;
      this.spans.push(passage.appendChild(span));
      if (gapAfter(index)) passage.append(gapAfter(index));
    }
  }

  /** `onPoint` gets a token's position or null, and `onPick` a position. */
  listen({ onPoint, onPick }) {
    const { container } = this;
    for (const span of this.spans) span.role = "option";
    // Between two lines the pointer is on no token, and the last one stays.
    const onToken = (action) => (event) =>
      "position" in event.target && action(event.target.position);
    container.addEventListener("pointermove", onToken(onPoint));
    container.addEventListener("pointerleave", () => onPoint(null));
    container.addEventListener("click", onToken(onPick));
    container.addEventListener("keydown", (event) => {
      const next = this.neighbor(this.marks.pinned?.position ?? 0, event.key);
      if (next === undefined) return;
      event.preventDefault();
      onPick(clamp(next, 0, this.spans.length - 1));
    });
  }

  neighbor(position, key) {
    if (key === "ArrowUp" || key === "ArrowDown") {
      return this.onNextLine(position, key === "ArrowUp" ? -1 : 1);
    }
    const right = this.container.dir === "rtl" ? -1 : 1;
    const moves = { ArrowLeft: position - right, ArrowRight: position + right };
    return { ...moves, Home: 0, End: Infinity }[key];
  }

  /** A token that wraps, if only by its leading space, stands on the line with most of it. */
  boxOf(position) {
    const boxes = [...this.spans[position].getClientRects()];
    return boxes.reduce((widest, box) => (box.width > widest.width ? box : widest));
  }

  onNextLine(position, direction) {
    const onOneLine = (a, b) => Math.abs(a.top - b.top) < a.height / 2;
    const start = this.boxOf(position);
    const middle = (start.left + start.right) / 2;
    let [line, nearest, least] = [null, position, Infinity];
    for (let at = position + direction; this.spans[at]; at += direction) {
      const box = this.boxOf(at);
      if (!line && onOneLine(box, start)) continue;
      line ??= box;
      if (!onOneLine(box, line)) break;
      const gap = Math.abs(clamp(middle, box.left, box.right) - middle);
      if (gap < least) [nearest, least] = [at, gap];
    }
    return nearest;
  }

  /** Colours the tokens in `entries`, pairs of position and value, and clears the rest. */
  color(entries, scale) {
    for (const span of this.colored) {
      span.style.cssText = "";
      span.classList.remove("masked");
    }
    this.colored = [];
    for (const [position, value] of entries) {
      const [span, color] = [this.spans[position], scale.color(value)];
      if (!color) span.classList.add("masked");
      else if (!scale.isZero(color)) {
        span.style.cssText = `background: ${cssColor(color)}; color: ${inkOn(color)}`;
      }
      this.colored.push(span);
    }
  }

  /** Gives the class `name` to one token, or to none. */
  mark(name, position) {
    this.marks[name]?.classList.remove(name);
    this.marks[name] = this.spans[position];
    this.marks[name]?.classList.add(name);
  }

  pin(position) {
    this.marks.pinned?.removeAttribute("aria-selected");
    this.mark("pinned", position);
    this.marks.pinned.ariaSelected = "true";
    this.container.ariaActiveDescendantElement = this.marks.pinned;
  }

  reveal(position) {
    // Until it is laid out, a passage has a guessed height, and the scroll would miss.
    const passage = this.spans[position].parentElement;
    for (const each of [passage.previousSibling, passage, passage.nextSibling]) {
      each?.style.setProperty("content-visibility", "visible");
    }
    scrollWithin(this.container, this.spans[position]);
  }
}

// A text, token by token, which can be coloured and pointed at.

import { cssColor, inkOn } from "./colors.js";
import { clamp, element, inText, scrollWithin, separatorOf } from "./format.js";

const PASSAGE = 400; // tokens; a passage ends at the next line break, or at five times as many

export class TokenText {
  constructor(container, tokens, length) {
    Object.assign(this, { container, colored: [], marks: {}, spans: [] });
    const separator = separatorOf(tokens);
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
      if (separator && !span.textContent.endsWith("\n")) passage.append(separator);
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
      const next = this.neighbor(this.marks.pinned.position, event.key);
      if (next === undefined) return;
      event.preventDefault();
      onPick(clamp(next, 0, this.spans.length - 1));
    });
  }

  neighbor(position, key) {
    if (key === "ArrowUp" || key === "ArrowDown") {
      return this.onNextLine(position, key === "ArrowUp" ? -1 : 1);
    }
    return { ArrowLeft: position - 1, ArrowRight: position + 1, Home: 0, End: Infinity }[key];
  }

  onNextLine(position, direction) {
    const box = (index) => this.spans[index].getClientRects()[0];
    const onOneLine = (a, b) => Math.abs(box(a).top - box(b).top) < box(a).height / 2;
    const distance = (index) => Math.abs(box(index).left - box(position).left);
    let at = position;
    while (this.spans[at + direction] && onOneLine(at, position)) at += direction;
    for (let next = at + direction; this.spans[next]; at = next, next += direction) {
      if (!onOneLine(at, next) || distance(next) > distance(at)) break;
    }
    return at;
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

// The part of one axis that the map shows, in tokens.

import { clamp } from "./format.js";

const FEWEST_TOKENS = 6;

export class AxisView {
  constructor(length) {
    this.length = length;
    this.start = 0;
    this.span = length;
    this.largestZoom = Math.max(1, length / FEWEST_TOKENS);
  }

  /** The first token in view, and the one after the last. */
  get range() {
    return [Math.floor(this.start), Math.min(this.length, Math.ceil(this.start + this.span))];
  }

  /** Keeps in place what lies at `anchor`, a fraction of the view. */
  zoomTo(zoom, anchor) {
    const span = this.length / Math.min(zoom, this.largestZoom);
    const start = this.start + anchor * (this.span - span);
    this.span = span;
    this.moveTo(start);
  }

  moveTo(start) {
    this.start = clamp(start, 0, this.length - this.span);
  }

  panBy(fraction) {
    this.moveTo(this.start + fraction * this.span);
  }

  shows(token) {
    return token + 0.5 >= this.start && token + 0.5 <= this.start + this.span;
  }

  centerOn(token) {
    this.moveTo(token + 0.5 - this.span / 2);
  }

  reveal(token) {
    if (!this.shows(token)) this.centerOn(token);
  }

  fractionOf(token) {
    return (token - this.start) / this.span;
  }

  tokenAt(fraction) {
    return Math.min(this.length - 1, Math.floor(this.start + fraction * this.span));
  }
}

// Turns numbers and tokens into text, and text into elements. Nothing here parses markup.

const SYMBOLS = { "\n": "↵", "\r": "␍", "\t": "⇥" };
const EMPTY = "▫";
const INVISIBLE = /[\p{Cc}\p{Cs}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;

export const byId = (id) => document.getElementById(id);

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function formatNumber(value, digits = 3) {
  if (value === null || Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  if (value === 0) return "0";
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e6) return value.toExponential(digits - 1);
  return size >= 10 ** digits ? value.toFixed(0) : value.toPrecision(digits);
}

/** Words without spaces of their own, as from str.split, would run together. */
export const separatorOf = (tokens) => (tokens?.some((token) => token.includes(" ")) ? "" : " ");

export const formatCount = (count, one, many = `${one}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

export function showInvisible(token) {
  const code = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return token.replace(INVISIBLE, (character) => SYMBOLS[character] ?? code(character));
}

/** A token within running text, where its line breaks still break the line. */
export const inText = (token) => token.split("\n").map(showInvisible).join("↵\n") || EMPTY;

/** A token on its own, where the spaces at its ends would be lost. */
export function asLabel(token, longest = 24) {
  const shown = [...showInvisible(token).replace(/^ +| +$/g, (run) => "␣".repeat(run.length))];
  return shown.length > longest
    ? `${shown.slice(0, longest - 1).join("")}…`
    : shown.join("") || EMPTY;
}

/** Unlike scrollIntoView, this never scrolls the notebook around the page. */
export function scrollWithin(container, child) {
  const [outer, inner] = [container, child].map((each) => each.getBoundingClientRect());
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    container.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  }
}

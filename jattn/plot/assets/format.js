// Turns numbers into text, and text into elements. Nothing here parses markup.

export const byId = (id) => document.getElementById(id);

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Never more than `digits` significant digits, so 16,400 does not pass for exact. */
export function formatNumber(value, digits = 3) {
  if (value === null || Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  if (value === 0) return "0";
  return Math.abs(value) < 1e-3 ? value.toExponential(digits - 1) : value.toPrecision(digits);
}

/** Of a coarse value, only the first digit is known. */
export const formatValue = ({ value, coarse }) =>
  coarse && Number.isFinite(value) && value !== 0
    ? `≈${formatNumber(value, 1)}`
    : formatNumber(value);

export const formatCount = (count, one, many = `${one}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

/** Unlike scrollIntoView, this never scrolls the notebook around the page. */
export function scrollWithin(container, child) {
  const [outer, inner] = [container, child].map((each) => each.getBoundingClientRect());
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    container.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  }
}

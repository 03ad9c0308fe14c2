// Colour scales. In either theme, a small value is close to the colour of the page, and no
// value is close to the grey of a blank cell.

import { clamp, element, formatNumber } from "./format.js";

const RAMPS = {
  light: {
    sequential: ["#fffef5", "#e3f4cf", "#94d5bd", "#3fa9c9", "#2560ad", "#141c5e"],
    diverging: ["#1d4f9c", "#5fb4ff", "#fffef8", "#f0966f", "#a31629"],
  },
  dark: {
    sequential: ["#090a12", "#232659", "#275f8e", "#27a096", "#8bd66a", "#fdf6a0"],
    diverging: ["#a5d8ff", "#1470d0", "#090a12", "#b8432d", "#ffc9a3"],
  },
};
const NOT_FINITE = [255, 0, 200];
const LEVELS = 256;

function interpolate(stops) {
  const channels = (hex) => [1, 3, 5].map((at) => Number.parseInt(hex.slice(at, at + 2), 16));
  return Array.from({ length: LEVELS }, (_, level) => {
    const place = (level / (LEVELS - 1)) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    const [low, high] = stops.slice(below, below + 2).map(channels);
    return low.map((channel, i) => Math.round(channel + (high[i] - channel) * (place - below)));
  });
}

const PALETTES = new Map(
  Object.values(RAMPS).flatMap((ramps) => Object.values(ramps).map((s) => [s, interpolate(s)])),
);

function makeScale(stops, position, ticks) {
  const palette = PALETTES.get(stops);
  /** [red, green, blue], or null for a blank cell. */
  function color(value) {
    if (value === -Infinity) return null;
    if (!Number.isFinite(value)) return NOT_FINITE;
    return palette[Math.round(clamp(position(value), 0, 1) * (LEVELS - 1))];
  }
  /** The colour most of the way to that of zero. */
  const fade = (rgb) => rgb?.map((channel, i) => (channel + 2 * palette[0][i]) / 3);
  return {
    stops,
    ticks,
    color,
    faded: { color: (value) => fade(color(value)) },
    isZero: (rgb) => rgb === color(0),
  };
}

export function largestFinite(values) {
  let largest = 0;
  for (const value of values) {
    if (Number.isFinite(value) && Math.abs(value) > largest) largest = Math.abs(value);
  }
  return largest || 1;
}

export const linearScale = (theme, top) =>
  makeScale(RAMPS[theme].sequential, (value) => value / top, [0, top / 2, top]);

export function logScale(theme, floor, top) {
  const range = Math.log(top / floor);
  const position = (value) => Math.log(value / floor) / range;
  return makeScale(RAMPS[theme].sequential, position, [floor, Math.sqrt(floor * top), top]);
}

export const divergingScale = (theme, top) =>
  makeScale(RAMPS[theme].diverging, (value) => 0.5 + value / (2 * top), [-top, 0, top]);

export const cssColor = (color) => `rgb(${color.join(" ")})`;

/** Black or white, whichever can be read on `color`. */
export const inkOn = ([red, green, blue]) =>
  0.3 * red + 0.6 * green + 0.1 * blue > 125 ? "#000" : "#fff";

export function showScale(bar, scale) {
  const label = (tick) =>
    formatNumber(tick)
      .replace(/(\.\d*?)0+(e|$)/, "$1$2")
      .replace(/\.(e|$)/, "$1");
  bar.style.setProperty("--ramp", `linear-gradient(to right, ${scale.stops.join(", ")})`);
  bar.replaceChildren(...scale.ticks.map((tick) => element("span", "", label(tick))));
}

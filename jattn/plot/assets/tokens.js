// Turns tokens into text that can be read: alone, or running on.

const SYMBOLS = { "\n": "↵", "\r": "␍", "\t": "⇥" };
const EMPTY = "▫";
const INVISIBLE = /[\p{Cc}\p{Cs}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{1e800}-\u{1efff}]/u;

/** "rtl" or "ltr", whichever most of the letters are written in, or undefined if there are none. */
export function directionOf(text) {
  const letters = text.match(/\p{L}/gu);
  if (!letters) return undefined;
  const backward = letters.filter((letter) => RIGHT_TO_LEFT.test(letter));
  return 2 * backward.length > letters.length ? "rtl" : "ltr";
}

/** A tokenizer's pieces bring their own spaces, and so do single characters. Words do not. */
function bringSpaces(tokens) {
  const spaced = tokens.filter((token) => /^ | $/.test(token)).length;
  if (tokens.every((token) => [...token].length <= 1)) return spaced > 0;
  return spaced >= Math.max(2, tokens.length / 20);
}

/** A function that gives what stands after the token at a position: a space, or nothing. */
export function gapsOf(tokens) {
  if (!tokens) return () => " ";
  if (bringSpaces(tokens)) return () => "";
  return (at) => (/\s$/.test(tokens[at]) || /^ /.test(tokens[at + 1]) ? "" : " ");
}

export function showInvisible(token) {
  const code = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return token.replace(INVISIBLE, (character) => SYMBOLS[character] ?? code(character));
}

/** A token within running text, where its line breaks still break the line. */
export const inText = (token) => token.split("\n").map(showInvisible).join("↵\n") || EMPTY;

/** A token on its own, where the spaces at its ends would be lost. */
export function asLabel(token, longest = 24) {
  const shown = [...showInvisible(token).replace(/^ +| +$/g, (run) => "␣".repeat(run.length))];
  const label =
    shown.length > longest ? `${shown.slice(0, longest - 1).join("")}…` : shown.join("");
  // Isolated, it keeps its marks at the right ends, and does not reorder the numbers around it.
  return directionOf(token) === "rtl" ? `\u2067${label}\u2069` : label || EMPTY;
}

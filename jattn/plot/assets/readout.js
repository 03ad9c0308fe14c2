// The numbers: a table of the keys that the query reads, and the map's tooltip and note.

import {
  blockAt,
  cellAt,
  inKeyRange,
  keyCount,
  keyTokens,
  queryCount,
  queryTokens,
  storedKeys,
  topKeys,
} from "./data.js";
import { element, formatCount, formatNumber, formatValue } from "./format.js";
import { asLabel, directionOf, gapsOf, showInvisible } from "./tokens.js";

/** The textbook's stages, each with its name and meaning. */
export const STAGES = {
  raw: ["raw scores", "Q Kᵀ: each query against each key."],
  scaled: ["scaled", "Times the scale, by default 1 / √(a key's width)."],
  masked: ["masked", "After any modifier and bias, with -∞ where masked."],
  weights: ["weights", "The softmax of each row."],
};

const tokenName = (tokens, position) => (tokens ? asLabel(tokens[position]) : `#${position}`);

/** The keys with the largest values at this stage. At the last, those are the listed ones. */
function largestKeys(head, stage, query) {
  if (stage === "weights") return topKeys(head, query);
  const scores = storedKeys(head, stage, query).map((key) => [
    key,
    cellAt(head, stage, query, key).value,
  ]);
  scores.sort((a, b) => b[1] - a[1]);
  return scores.slice(0, head.top).map(([key]) => key);
}

const CONTEXT = 3; // tokens on each side of a key
const gapAfterKey = gapsOf(keyTokens);

function keysBetween(first, end) {
  const start = Math.max(0, first);
  const tokens = keyTokens.slice(start, end).map((token, i) => token + gapAfterKey(start + i));
  return showInvisible(tokens.join(""));
}

/** A key among its neighbours, since in a long text it is often out of sight. */
function keyInContext(key, withContext, onKey) {
  const button = element("button", "", tokenName(keyTokens, key));
  button.title = "Show in the text and on the map";
  button.addEventListener("click", () => onKey(key));
  if (!withContext || !keyTokens) return element("div", "context", button);
  const before = keysBetween(key - CONTEXT, key);
  const after = gapAfterKey(key) + keysBetween(key + 1, key + 1 + CONTEXT);
  const parts = [element("span", "before", before), button, element("span", "after", after)];
  const dir = directionOf(keyTokens[key]) ?? directionOf(before + after) ?? "ltr";
  return Object.assign(element("div", "context", ...parts), { dir });
}

function keyRow(head, stages, stage, query, key, onKey) {
  const weight = Math.max(0, cellAt(head, "weights", query, key).value); // 0 if masked
  const values = stages.map((each) => {
    const value = each === "weights" ? weight : cellAt(head, each, query, key).value;
    return element("td", each === stage ? "current" : "", formatNumber(value));
  });
  const label = element("th", "", keyInContext(key, stages.length === 1, onKey));
  const row = element("tr", "", label, element("td", "quiet", key), ...values);
  row.style.setProperty("--share", `${100 * (weight || 0)}%`);
  return row;
}

/** What the table's keys come to, at the stage that chose them. */
function describeRow(head, stage, query, keys) {
  if (keys.length === 0) return "nothing: it has no key to read.";
  if (stage !== "weights") {
    const largest = formatValue(cellAt(head, stage, query, keys[0]));
    const among = stage in head.map.arrays ? "" : " among the listed keys";
    return `largest ${stage} score ${largest}${among}`;
  }
  const { entropy, maxScore, listedWeight } = head.lists;
  const facts = [`entropy ${formatNumber(entropy[query])} nats`];
  const score = "masked" in head.lists ? "masked score" : "score";
  if (maxScore) facts.push(`largest ${score} ${formatNumber(maxScore[query])}`);
  return [...facts, `${formatNumber(100 * listedWeight[query])}% listed`].join(" · ");
}

export function showReadout(container, head, stage, query, onKey) {
  const stages = Object.keys(STAGES).filter((each) => each in head.lists);
  const keys = largestKeys(head, stage, query);
  const names = ["key", "at", ...stages.map((each) => each.replace(/s$/, ""))];
  const header = element("tr", "", ...names.map((name) => element("th", "", name)));
  const rows = keys.map((key) => keyRow(head, stages, stage, query, key, onKey));
  const verb = stage === "weights" ? "reads" : "scores";
  container.replaceChildren(
    element("p", "", element("b", "", tokenName(queryTokens, query)), ` at ${query} ${verb}`),
    element("p", "quiet", describeRow(head, stage, query, keys)),
    element("table", "", element("thead", "", header), element("tbody", "", ...rows)),
  );
}

export function showKeyTotal(container, head, key) {
  const total = formatNumber(head.lists.keyMass[key]);
  const name = element("b", "", tokenName(keyTokens, key));
  container.replaceChildren(name, ` at ${key} gets a total weight of ${total}`);
}

export function describeCell(head, stage, [query, key]) {
  const blank = head.knowsMask ? "masked" : "0";
  const describe = (cell) => (cell.value === -Infinity ? blank : formatValue(cell));
  const name = (tokens, at) => (tokens ? `${at}  ${tokenName(tokens, at)}` : at);
  const lines = [`query ${name(queryTokens, query)}`, `key ${name(keyTokens, key)}`];
  const cell = cellAt(head, stage, query, key);
  const block = blockAt(head, stage, query, key);
  if (cell) {
    const guessed = head.seemsCausal && block.value !== -Infinity && !inKeyRange(head, query, key);
    const quantity = stage === "weights" ? "weight" : "score";
    lines.push(`${quantity}: ${describe(cell)}${guessed ? ", if causal" : ""}`);
  }
  if (head.map.merged) {
    const span = (at, size, length) => {
      const first = at - (at % size);
      return `${first}–${Math.min(first + size, length) - 1}`;
    };
    const [down, across] = head.map.block;
    const [queries, keys] = [span(query, down, queryCount), span(key, across, keyCount)];
    lines.push(`queries ${queries} on keys ${keys}: ${describe(block)}`);
  }
  return lines.join("\n");
}

export function describeMerging(head) {
  if (!head.map.merged) return "";
  const [queries, keys] = head.map.block;
  return (
    `Cells are merged: each sums ${formatCount(keys, "key")} and averages ` +
    `${formatCount(queries, "query", "queries")}. ` +
    `Zoomed in, they fade and get stripes, behind each query's top ${head.top} weights.` +
    (head.seemsCausal
      ? " No query is seen to read a later key, so the map is drawn as causal."
      : "")
  );
}

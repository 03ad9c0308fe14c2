// The numbers: a table of the keys that the query reads, and the map's tooltip and note.

import {
  keyCount,
  keyTokens,
  knownValues,
  queryCount,
  queryTokens,
  topKeys,
  valueAt,
} from "./data.js";
import {
  asLabel,
  element,
  formatCount,
  formatNumber,
  separatorOf,
  showInvisible,
} from "./format.js";

/** The textbook's stages, each with its name and meaning. */
export const STAGES = {
  raw: ["raw scores", "Q Kᵀ: each query against each key."],
  scaled: ["scaled", "Times the scale, by default 1 / √d_k."],
  masked: ["masked", "After any modifier and bias, with -∞ where masked."],
  weights: ["weights", "The softmax of each row."],
};

const tokenName = (tokens, position) => (tokens ? asLabel(tokens[position]) : `#${position}`);

/** The keys with the largest values at this stage. At the last, those are the listed ones. */
function largestKeys(head, stage, query) {
  if (stage === "weights") return topKeys(head, query);
  const entries = [...knownValues(head, stage, query)].sort((a, b) => b[1] - a[1]);
  return entries.slice(0, head.top).map(([key]) => key);
}

const CONTEXT = 3; // tokens on each side of a key
const separator = separatorOf(keyTokens);

/** A key among its neighbours, since in a long text it is often out of sight. */
function keyInContext(key, withContext, onKey) {
  const button = element("button", "", tokenName(keyTokens, key));
  button.title = "Show in the text and on the map";
  button.addEventListener("click", () => onKey(key));
  if (!withContext || !keyTokens) return element("div", "context", button);
  const [before, after] = [
    [...keyTokens.slice(Math.max(0, key - CONTEXT), key), ""],
    ["", ...keyTokens.slice(key + 1, key + 1 + CONTEXT)],
  ].map((tokens) => showInvisible(tokens.join(separator)));
  return element(
    "div",
    "context",
    element("span", "before", before),
    button,
    element("span", "", after),
  );
}

function keyRow(head, stages, stage, query, key, onKey) {
  const weight = weightAt(head, query, key);
  const values = stages.map((each) => {
    const value = each === "weights" ? weight : valueAt(head, each, query, key);
    return element("td", each === stage ? "current" : "", formatNumber(value));
  });
  const label = element("th", "", keyInContext(key, stages.length === 1, onKey));
  const row = element("tr", "", label, element("td", "quiet", key), ...values);
  row.style.setProperty("--share", `${100 * (weight || 0)}%`);
  return row;
}

const weightAt = (head, query, key) => Math.max(0, valueAt(head, "weights", query, key));

export function showReadout(container, head, stage, query, onKey) {
  const { entropy, maxScore } = head.lists;
  const stages = Object.keys(STAGES).filter((each) => each in head.lists);
  const keys = largestKeys(head, stage, query);
  const facts = [`entropy ${formatNumber(entropy[query])} nats`];
  if (maxScore) facts.push(`largest score ${formatNumber(maxScore[query])}`);
  const total = keys.reduce((sum, key) => sum + weightAt(head, query, key), 0);
  facts.push(`${(100 * total).toFixed(0)}% listed`);

  const names = ["key", "at", ...stages.map((each) => each.replace(/s$/, ""))];
  const header = element("tr", "", ...names.map((name) => element("th", "", name)));
  const rows = keys.map((key) => keyRow(head, stages, stage, query, key, onKey));
  container.replaceChildren(
    element("p", "", element("b", "", tokenName(queryTokens, query)), ` at ${query} reads`),
    element("p", "quiet", keys.length ? facts.join(" · ") : "nothing: it has no key to read."),
    element("table", "", element("thead", "", header), element("tbody", "", ...rows)),
  );
}

export function describeCell(head, stage, [query, key]) {
  const { arrays, block, coarse, shape } = head.map;
  const describe = (value, rounded) => {
    if (value === -Infinity) return head.knowsMask ? "masked" : "0";
    return rounded ? `≈ ${formatNumber(value, 2)}` : formatNumber(value);
  };
  const name = (tokens, at) => (tokens ? `${at}  ${tokenName(tokens, at)}` : at);
  const lines = [`query ${name(queryTokens, query)}`, `key ${name(keyTokens, key)}`];
  const value = valueAt(head, stage, query, key);
  if (value !== undefined) {
    const rounded = coarse && !topKeys(head, query).includes(key);
    lines.push(`${stage === "weights" ? "weight" : "score"}: ${describe(value, rounded)}`);
  }
  if (head.map.merged) {
    const [row, column] = [query, key].map((at, axis) => Math.floor(at / block[axis]));
    const span = (at, size, length) => `${at * size}–${Math.min((at + 1) * size, length) - 1}`;
    const [queries, keys] = [span(row, block[0], queryCount), span(column, block[1], keyCount)];
    const merged = describe(arrays.weights[row * shape[1] + column], coarse);
    lines.push(`queries ${queries} on keys ${keys}: ${merged}`);
  }
  return lines.join("\n");
}

export function describeMerging(head) {
  if (!head.map.merged) return "";
  const [queries, keys] = head.map.block;
  return (
    `Cells are merged: each sums ${formatCount(keys, "key")} and averages ` +
    `${formatCount(queries, "query", "queries")}. ` +
    `Zoomed in, they fade behind each query's top ${head.top} weights.`
  );
}

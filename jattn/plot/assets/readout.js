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

const valueText = (head, cell) =>
  cell.value === -Infinity ? (head.knowsMask ? "masked" : "0") : formatValue(cell);

/** One cell's value, if the page has it. */
function describeValue(head, stage, query, key) {
  const cell = cellAt(head, stage, query, key);
  if (!cell) return null;
  const isHidden = blockAt(head, stage, query, key).value === -Infinity;
  const guessed = head.seemsCausal && !isHidden && !inKeyRange(head, query, key);
  const quantity = stage === "weights" ? "weight" : "score";
  return `${quantity}: ${valueText(head, cell)}${guessed ? ", if causal" : ""}`;
}

/** With a `query`, it also gives that cell, for those who have no pointer to ask with. */
export function showKeyTotal(container, head, key, stage, query) {
  const total = formatNumber(head.lists.keyMass[key]);
  const name = element("b", "", tokenName(keyTokens, key));
  const value = query === undefined ? null : describeValue(head, stage, query, key);
  const cell = value ? ` · from query ${query}, ${value}` : "";
  container.replaceChildren(name, ` at ${key} gets a total weight of ${total}${cell}`);
}

export function describeCell(head, stage, [query, key]) {
  const name = (tokens, at) => (tokens ? `${at}  ${tokenName(tokens, at)}` : at);
  const lines = [`query ${name(queryTokens, query)}`, `key ${name(keyTokens, key)}`];
  const value = describeValue(head, stage, query, key);
  if (value) lines.push(value);
  if (head.map.merged) {
    const span = (at, size, length) => {
      const first = at - (at % size);
      return `${first}–${Math.min(first + size, length) - 1}`;
    };
    const [down, across] = head.map.block;
    const [queries, keys] = [span(query, down, queryCount), span(key, across, keyCount)];
    const block = valueText(head, blockAt(head, stage, query, key));
    lines.push(`queries ${queries} on keys ${keys}: ${block}`);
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

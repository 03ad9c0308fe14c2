// Holds what is chosen, and connects the parts.

import { divergingScale, largestFinite, linearScale, logScale, showScale } from "./colors.js";
import {
  cellAt,
  data,
  heads,
  keyCount,
  keyTokens,
  queryCount,
  queryTokens,
  storedKeys,
  topKeys,
  unpackHead,
} from "./data.js";
import { byId, clamp, element, formatCount, formatNumber } from "./format.js";
import { listenToExpand, setExpanded } from "./expand.js";
import { Gallery, MEASURES, ORDERS } from "./gallery.js";
import { AttentionMap } from "./map.js";
import { describeCell, describeMerging, STAGES, showKeyTotal, showReadout } from "./readout.js";
import { TokenText } from "./text.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const state = {
  head: null,
  stage: "weights",
  theme: prefersDark.matches ? "dark" : "light",
  pinned: [queryCount - 1], // a query, and maybe a key
  pointed: null, // the same, for a token under the pointer
  pointer: null, // where it is on the map: the cell there changes with the view
};
const scales = {}; // of the map, and of the query's row in the text

const gallery = new Gallery(byId("gallery"), openHead);
const queryText = new TokenText(byId("queries"), queryTokens, queryCount);
const keyText = data.readsItself ? queryText : new TokenText(byId("keys"), keyTokens, keyCount);
const attentionMap = new AttentionMap(byId("map"), {
  onPoint: pointAtMap,
  onPick: pin,
  onMove: () => redraw("map"),
});

// Each part also redraws those after it. Changes within one frame are drawn together.
const PARTS = { head: drawHead, map: drawMap, query: drawQuery };
const stale = new Set();

function redraw(part) {
  if (!state.head) return;
  if (stale.size === 0) requestAnimationFrame(drawStale);
  stale.add(part);
  document.body.ariaBusy = "true";
}

function drawStale() {
  const first = Object.keys(PARTS).findIndex((part) => stale.has(part));
  stale.clear();
  for (const draw of Object.values(PARTS).slice(first)) draw();
  document.body.ariaBusy = String(state.head.index !== gallery.current.index);
}

function weightScale(...arrays) {
  const top = Math.max(...arrays.map(largestFinite));
  if (!byId("log").checked) return linearScale(state.theme, top);
  return logScale(state.theme, Number(byId("floor").value), Math.max(1, top));
}

/** The scaled and the masked scores share a scale, so that only what changes looks different. */
function scoreScale(head, stage) {
  const arrays = stage in head.map.arrays ? head.map.arrays : head.lists;
  const shared = stage === "raw" ? [arrays.raw] : [arrays.scaled, arrays.masked];
  return divergingScale(state.theme, Math.max(...shared.map(largestFinite)));
}

/** The stage that the map shows: a large page has scores only for the listed keys. */
const mapStage = () => (state.stage in state.head.map.arrays ? state.stage : "weights");

function drawHead() {
  const { head, stage } = state;
  const weights = weightScale(head.map.arrays.weights, head.lists.weights);
  scales.row = stage === "weights" ? weights : scoreScale(head, stage);
  scales.map = mapStage() === stage ? scales.row : weights;
  showScale(byId("map-scale"), scales.map);
  byId("head-name").textContent = head.name;
  byId("measures").textContent = Object.entries(head.measures)
    .map(([name, value]) => `${MEASURES[name]} ${formatNumber(value)}`)
    .join(" · ");
  byId("merged").textContent = describeMerging(head);
  byId("blank-key").textContent = head.knowsMask ? "masked" : "exactly 0";
  byId("nan-key").hidden = !head.map.arrays[mapStage()].some((x) => !(x < Infinity));
  byId("stages").hidden = byId("stage-meaning").hidden = !("raw" in head.lists);
  for (const button of byId("stages").children) button.ariaPressed = String(button.value === stage);
  const partly =
    " This page is large, so it has scores only for the listed keys, and no map of them.";
  byId("stage-meaning").textContent = STAGES[stage][1] + (mapStage() === stage ? "" : partly);
  colorTextByToken();
}

function colorTextByToken() {
  const tint = byId("tint").value;
  for (const text of [queryText, keyText]) text.color([]);
  byId("text-scale").hidden = tint === "row" && scales.row === scales.map;
  if (tint === "row") return showScale(byId("text-scale"), scales.row);
  const values = state.head.lists[tint];
  const top = largestFinite(values);
  const isLog = tint === "keyMass" && byId("log").checked;
  const floor = Math.min(top, queryCount / keyCount) * Number(byId("floor").value);
  const scale = isLog ? logScale(state.theme, floor, top) : linearScale(state.theme, top);
  (tint === "entropy" ? queryText : keyText).color(values.entries(), scale);
  showScale(byId("text-scale"), scale);
}

function drawMap() {
  attentionMap.drawPicture(state.head, mapStage(), scales.map);
  const [queries, keys] = attentionMap.views.map(({ range }) => `${range[0]} to ${range[1] - 1}`);
  byId("map").ariaLabel = `Map of queries ${queries} by keys ${keys}`;
}

/** A query and a key. Where no key was chosen, it is the one that the query reads most. */
function withKey([query, key]) {
  const best = state.head && topKeys(state.head, query)[0];
  return [query, key ?? best ?? Math.min(query, keyCount - 1)];
}

function drawQuery() {
  const { head, stage } = state;
  const onMap = state.pointer && attentionMap.cellUnder(state.pointer);
  const [query, key] = onMap ?? state.pointed ?? state.pinned;
  const marked = withKey([query, key]);
  if (onMap || !byId("tooltip").hidden) queryText.reveal(query);
  attentionMap.drawMarks(marked, onMap && state.pointer);
  drawTooltip(onMap);
  if (byId("tint").value === "row") {
    const entry = (each) => [each, cellAt(head, stage, query, each).value];
    keyText.color(storedKeys(head, stage, query).map(entry), scales.row);
  }
  queryText.mark("query", query);
  keyText.mark("key", key);
  const totalled = key ?? (data.readsItself ? query : marked[1]);
  const unseen = key === undefined || onMap ? undefined : query; // else the tooltip has the cell
  showKeyTotal(byId("key-total"), head, totalled, mapStage(), unseen);
  const shown = [head, stage, query];
  if (shown.every((each, index) => each === state.inReadout?.[index])) return; // keeps its focus
  state.inReadout = shown;
  showReadout(byId("readout"), head, stage, query, (chosen) => pinKey(query, chosen));
}

function drawTooltip(cell) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !cell;
  if (!cell) return;
  tooltip.textContent = describeCell(state.head, mapStage(), cell);
  const left = Math.min(state.pointer.x + 14, window.innerWidth - tooltip.offsetWidth - 16);
  tooltip.style.left = `${Math.max(0, left)}px`;
  tooltip.style.top = `${Math.max(0, state.pointer.y - tooltip.offsetHeight - 10)}px`;
}

async function openHead(head, collapse) {
  if (collapse) setExpanded(false);
  gallery.mark(head);
  document.body.ariaBusy = "true";
  const unpacked = await unpackHead(head);
  if (gallery.current !== head) return; // another was opened meanwhile
  state.head = unpacked;
  if (!(state.stage in unpacked.lists)) state.stage = "weights";
  redraw("head");
}

function point(cell) {
  state.pointed = cell;
  redraw("query");
}

function pointAtMap(pointer) {
  if (!(pointer || state.pointer)) return;
  state.pointer = pointer;
  redraw("query");
}

/** Keeps a query, and maybe a key, and brings them into view. `pointer` chose them on the map. */
function pin(cell, pointer = null) {
  const [query, key] = cell;
  Object.assign(state, { pinned: cell, pointed: null, pointer });
  byId("go-query").value = query;
  byId("go-key").value = key ?? "";
  queryText.pin(query);
  queryText.reveal(query);
  if (keyText !== queryText && key !== undefined) keyText.pin(key);
  if (pointer) redraw("query");
  else attentionMap.reveal(withKey(cell));
}

function pinKey(query, key) {
  pin([query, key]);
  keyText.reveal(key);
}

/** Goes to the positions in the two fields. `field` is the one that was edited. */
function goTo(field) {
  const position = (id, length) => {
    const typed = byId(id).valueAsNumber;
    return Number.isNaN(typed) ? undefined : clamp(Math.round(typed), 0, length - 1);
  };
  const query = position("go-query", queryCount) ?? state.pinned[0];
  const key = position("go-key", keyCount);
  if (field === "go-key" && key !== undefined) pinKey(query, key);
  else pin([query, key]);
}

function recolor() {
  document.documentElement.style.colorScheme = state.theme;
  byId("floor").hidden = !byId("log").checked;
  gallery.recolor(weightScale);
  redraw("head");
}

function setTheme(isDark) {
  state.theme = isDark ? "dark" : "light";
  recolor();
}

function stageButton([stage, [name]], index) {
  const button = Object.assign(element("button", "stage", `${index + 1}. ${name}`), {
    value: stage,
  });
  button.addEventListener("click", () => {
    state.stage = stage;
    redraw("head");
  });
  return button;
}

function summary() {
  const parts = [formatCount(data.layers.length, "layer"), formatCount(heads.length, "head")];
  if (data.readsItself) parts.push(formatCount(queryCount, "token"));
  else parts.push(formatCount(queryCount, "query", "queries"), formatCount(keyCount, "key"));
  if (data.examples > 1) parts.push(`the first of ${data.examples} examples`);
  return parts.join(" · ");
}

function connectControls() {
  const on = (id, type, action) => byId(id).addEventListener(type, action);
  on("log", "change", recolor);
  on("floor", "change", recolor);
  on("theme", "click", () => setTheme(state.theme === "light"));
  on("sort", "change", () => gallery.sort(ORDERS[byId("sort").selectedIndex]));
  listenToExpand(() => gallery.mark(gallery.current));
  for (const id of ["go-query", "go-key"]) {
    on(id, "change", () => goTo(id));
    on(id, "keydown", ({ key }) => key === "Enter" && goTo(id));
  }
  on("tint", "change", () => redraw("head"));
  on("zoom-in", "click", () => attentionMap.zoomBy(2));
  on("zoom-out", "click", () => attentionMap.zoomBy(0.5));
  on("zoom-reset", "click", () => attentionMap.zoomBy(0));
  prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
  document.addEventListener("keydown", ({ key }) => {
    if (key === "[" || key === "]") gallery.step(key === "[" ? -1 : 1);
  });
  queryText.listen({
    onPoint: (query) => point(query === null ? null : [query]),
    onPick: (query) => pin([query]),
  });
  if (keyText === queryText) return;
  keyText.listen({
    onPoint: (key) => point(key === null ? null : [state.pinned[0], key]),
    onPick: (key) => pinKey(state.pinned[0], key),
  });
}

byId("summary").textContent = summary();
byId("sort").append(...ORDERS.map(([label]) => new Option(label)));
byId("stages").append(...Object.entries(STAGES).map(stageButton));
// Weights are about 1 / keys, so in a long text most are too small to see on a linear scale.
byId("log").checked = keyCount > 32;
byId("floor").value = heads[0].map.shape[1] > 512 ? "1e-4" : "1e-3";
byId("go-query").max = queryCount - 1;
byId("go-key").max = keyCount - 1;
if (!data.readsItself) {
  byId("keys").hidden = false;
  for (const id of ["queries", "keys"]) byId(id).dataset.title = id;
}
connectControls();
recolor();
gallery.sort(ORDERS[0]);
pin(state.pinned);

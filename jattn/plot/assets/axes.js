// Labels the map's edges: with tokens where there is room for each, and else with positions.

import { asLabel } from "./format.js";

export const MARGIN = { left: 66, top: 58, right: 4, bottom: 2 };
const LINE_HEIGHT = 10;

/** Round positions, about `spacing` tokens apart or more. */
function ticks([first, end], spacing) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(spacing)));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= spacing);
  const positions = [];
  for (let at = Math.ceil(first / step) * step; at < end; at += step) positions.push(at);
  return positions;
}

function axisLabels(view, tokens, tokenSize, numberSize) {
  const named = Boolean(tokens) && tokenSize >= LINE_HEIGHT;
  const labels = ticks(view.range, named ? 1 : numberSize / tokenSize)
    .filter((at) => view.shows(at))
    .map((at) => [at + 0.5, named ? asLabel(tokens[at], 9) : String(at)]);
  return { named, labels };
}

export function drawAxes(context, plot, queries, keys) {
  const { left, top } = MARGIN;
  context.textAlign = "right";
  const rows = axisLabels(plot.views[0], queries, plot.token[0], 36);
  for (const [at, label] of rows.labels) {
    context.fillText(label, left - 5, plot.y(at), MARGIN.left - 6);
  }
  const columns = axisLabels(plot.views[1], keys, plot.token[1], 52);
  const turned = columns.labels.some(
    ([, label]) => columns.named && context.measureText(label).width > plot.token[1] - 2,
  );
  context.textAlign = turned ? "left" : "center";
  for (const [at, label] of columns.labels) {
    context.save();
    context.translate(plot.x(at), top - (turned ? 5 : 9));
    if (turned) context.rotate(-Math.PI / 2);
    context.fillText(label, 0, 0, MARGIN.top - 6);
    context.restore();
  }
  context.textAlign = "right";
  context.fillText("key →", left - 14, top - 30);
  context.fillText("query ↓", left - 14, top - 16);
}

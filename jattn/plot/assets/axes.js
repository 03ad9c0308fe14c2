// Labels the map's edges with positions, and with tokens too where there is room for each.

import { asLabel } from "./tokens.js";

export const MARGIN = { left: 92, top: 70, right: 4, bottom: 2 };
const LINE_HEIGHT = 10;
const GAP = 5;

/** The round positions in view, about `spacing` tokens apart or more. */
function ticks(view, spacing) {
  const [first, end] = view.range;
  const power = 10 ** Math.max(0, Math.floor(Math.log10(spacing)));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= spacing);
  const positions = [];
  for (let at = Math.ceil(first / step) * step; at < end; at += step) positions.push(at);
  const shown = positions.filter((at) => view.shows(at));
  return shown.length ? shown : [view.tokenAt(0.5)];
}

/** Pairs of position and label, or none if they would overlap. */
const tokenLabels = (view, tokens, size) =>
  tokens && size >= LINE_HEIGHT ? ticks(view, 1).map((at) => [at, asLabel(tokens[at], 9)]) : [];

const widthOf = (context, text) => context.measureText(text).width;
const widest = (context, labels) => Math.max(...labels.map(([, text]) => widthOf(context, text)));

function drawQueryAxis(context, plot, tokens) {
  const [view, size] = [plot.views[0], plot.token[0]];
  const labels = tokenLabels(view, tokens, size);
  const room = plot.left - widthOf(context, view.length - 1) - 3 * GAP;
  const taken = labels.length ? Math.min(room, widest(context, labels)) + GAP : 0;
  context.textAlign = "right";
  for (const [at, label] of labels)
    context.fillText(label, plot.left - GAP, plot.y(at + 0.5), room);
  for (const at of ticks(view, 30 / size)) {
    context.fillText(at, plot.left - GAP - taken, plot.y(at + 0.5));
  }
}

function drawKeyAxis(context, plot, tokens) {
  const [view, size] = [plot.views[1], plot.token[1]];
  const labels = tokenLabels(view, tokens, size);
  const room = plot.top - LINE_HEIGHT - 3 * GAP;
  const turned = widest(context, labels) > size - 2;
  context.textAlign = turned ? "left" : "center";
  for (const [at, label] of labels) {
    context.save();
    context.translate(plot.x(at + 0.5), plot.top - (turned ? GAP : 9));
    if (turned) context.rotate(-Math.PI / 2);
    context.fillText(label, 0, 0, turned ? room : size);
    context.restore();
  }
  const height = turned ? Math.min(room, widest(context, labels)) : LINE_HEIGHT;
  const y = plot.top - 9 - (labels.length ? height + GAP : 0);
  const numberWidth = widthOf(context, view.length - 1);
  context.textAlign = "center";
  for (const at of ticks(view, (numberWidth + 20) / size)) {
    const rightmost = plot.left + plot.width + plot.right - widthOf(context, at) / 2;
    context.fillText(at, Math.min(plot.x(at + 0.5), rightmost), y);
  }
}

export function drawAxes(context, plot, queries, keys) {
  drawQueryAxis(context, plot, queries);
  drawKeyAxis(context, plot, keys);
  context.textAlign = "right";
  context.fillText("key →", plot.left - 24, plot.top - 30);
  context.fillText("query ↓", plot.left - 24, plot.top - 16);
}

// Paints the cells of a map.

import { cssColor, inkOn } from "./colors.js";
import { cellAt, topKeys } from "./data.js";
import { formatValue } from "./format.js";

// All in pixels.
const NUMBERED_CELL = [36, 16]; // the width and height that a number needs
const SHARP_BLOCK = 5; // zoomed in, merged cells this large get the listed keys drawn over them
const STRIPED_BLOCK = 16; // and these have room for stripes, which tell them from single weights
const STRIPE_PERIOD = 6;

/** The value furthest from zero, so that one sharp weight survives in a crowded pixel. */
function strongest(values, width, [top, bottom], [left, right]) {
  let best = -Infinity;
  for (let row = top; row < bottom; row++) {
    for (let column = left; column < right; column++) {
      const value = values[row * width + column];
      if (Number.isNaN(value)) return value;
      if (best === -Infinity || (value !== -Infinity && Math.abs(value) > Math.abs(best))) {
        best = value;
      }
    }
  }
  return best;
}

/** An image of the cells in `rows` and `columns`, with `step` cells to a pixel each way. */
export function cellImage(map, stage, scale, rows, columns, [down, across] = [1, 1]) {
  const height = Math.ceil((rows[1] - rows[0]) / down);
  const width = Math.ceil((columns[1] - columns[0]) / across);
  const image = new ImageData(width, height);
  for (let y = 0, at = 0; y < height; y++) {
    const top = rows[0] + y * down;
    const pixelRows = [top, Math.min(top + down, rows[1])];
    for (let x = 0; x < width; x++, at += 4) {
      const left = columns[0] + x * across;
      const pixelColumns = [left, Math.min(left + across, columns[1])];
      const color = scale.color(
        strongest(map.arrays[stage], map.shape[1], pixelRows, pixelColumns),
      );
      if (color) {
        image.data.set(color, at);
        image.data[at + 3] = 255;
      }
    }
  }
  return image;
}

export function putImage(canvas, image) {
  [canvas.width, canvas.height] = [image.width, image.height];
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** Draws the cells in view. `plot` places tokens on the canvas: see `AttentionMap.layOut`. */
export function drawCells(context, plot, head, stage, scale) {
  const { map } = head;
  const block = Math.min(...plot.token.map((size, axis) => size * map.block[axis]));
  const sharp = map.merged && plot.zoomed && Math.min(...plot.token) >= 1 && block >= SHARP_BLOCK;
  drawImage(context, plot, map, stage, sharp ? scale.faded : scale);
  if (sharp && block >= STRIPED_BLOCK) drawStripes(context, plot);
  if (map.merged) clearUnreadKeys(context, plot, head);
  if (sharp) drawListedKeys(context, plot, head, scale);
  if (plot.token[1] >= NUMBERED_CELL[0] && plot.token[0] >= NUMBERED_CELL[1]) {
    writeValues(context, plot, head, stage, scale);
  }
}

function drawImage(context, plot, map, stage, scale) {
  const [rows, columns] = plot.views.map(({ range }, axis) => [
    Math.floor(range[0] / map.block[axis]),
    Math.ceil(range[1] / map.block[axis]),
  ]);
  const step = plot.token.map((size, axis) =>
    Math.ceil(1 / (size * map.block[axis] * devicePixelRatio)),
  );
  const source = document.createElement("canvas");
  putImage(source, cellImage(map, stage, scale, rows, columns, step));
  context.imageSmoothingEnabled = false;
  context.drawImage(
    source,
    plot.x(columns[0] * map.block[1]),
    plot.y(rows[0] * map.block[0]),
    source.width * step[1] * map.block[1] * plot.token[1],
    source.height * step[0] * map.block[0] * plot.token[0],
  );
}

function drawStripes(context, { left, top, width, height }) {
  context.save();
  context.globalCompositeOperation = "source-atop"; // blank cells are still clear, and stay so
  context.strokeStyle = "#8888";
  context.beginPath();
  for (let x = left - height; x < left + width; x += STRIPE_PERIOD) {
    context.moveTo(x, top + height);
    context.lineTo(x + height, top);
  }
  context.stroke();
  context.restore();
}

/** A merged cell on the edge of a mask covers keys on both sides of it. */
function clearUnreadKeys(context, plot, { lists }) {
  const [rows] = plot.views;
  for (let y = 0; y < plot.height; y++) {
    const [top, bottom] = [y, y + 0.999].map((at) => rows.tokenAt(at / plot.height));
    let [first, end] = [plot.views[1].length, 0];
    for (let query = top; query <= bottom; query++) {
      if (lists.endKey[query] <= lists.firstKey[query]) continue; // it reads nothing
      first = Math.min(first, lists.firstKey[query]);
      end = Math.max(end, lists.endKey[query]);
    }
    // Rounded outward, so that a narrow window of keys keeps a pixel.
    const [left, right] = [Math.floor(plot.x(first)), Math.ceil(plot.x(end))];
    context.clearRect(0, plot.top + y, Math.max(0, left), 1);
    context.clearRect(right, plot.top + y, Math.max(0, plot.left + plot.width - right), 1);
  }
}

function drawListedKeys(context, plot, head, scale) {
  const [x, y] = [plot.x, plot.y].map((place) => (at) => Math.round(place(at))); // no seams
  const [first, end] = plot.views[0].range;
  for (let query = first; query < end; query++) {
    for (const key of topKeys(head, query)) {
      context.fillStyle = cssColor(scale.color(cellAt(head, "weights", query, key).value));
      context.fillRect(x(key), y(query), x(key + 1) - x(key), y(query + 1) - y(query));
    }
  }
}

function writeValues(context, plot, head, stage, scale) {
  const [rows, columns] = plot.views.map((view) => view.range);
  context.textAlign = "center";
  for (let query = rows[0]; query < rows[1]; query++) {
    for (let key = columns[0]; key < columns[1]; key++) {
      const cell = cellAt(head, stage, query, key);
      const color = cell && scale.color(cell.value);
      if (!color) continue;
      context.fillStyle = inkOn(color);
      const [text, x, y] = [formatValue(cell), plot.x(key + 0.5), plot.y(query + 0.5)];
      const width = Math.min(context.measureText(text).width, plot.token[1] - 4);
      // Cut by the map's edge, 0.00364 would read as 64.
      const isWhole = x - width / 2 >= plot.left && x + width / 2 <= plot.left + plot.width;
      if (isWhole) context.fillText(text, x, y, width);
    }
  }
}

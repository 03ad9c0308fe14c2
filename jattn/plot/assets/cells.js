// Paints the cells of a map.

import { cssColor, inkOn } from "./colors.js";
import { topKeys } from "./data.js";
import { formatNumber } from "./format.js";

const NUMBERED_CELL = [38, 16]; // the width and height, in pixels, that a number needs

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
export function drawCells(context, plot, map, stage, scale) {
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
  if (map.merged || !fitsNumbers(plot)) return;
  for (let query = rows[0]; query < rows[1]; query++) {
    for (let key = columns[0]; key < columns[1]; key++) {
      writeValue(context, plot, query, key, map.arrays[stage][query * map.shape[1] + key], scale);
    }
  }
}

/** Draws each query's top weights at the size of a token, over merged cells. */
export function drawTopWeights(context, plot, head, scale) {
  const [height, width] = plot.token;
  const [first, end] = plot.views[0].range;
  for (let query = first; query < end; query++) {
    for (const [rank, key] of topKeys(head, query).entries()) {
      const weight = head.lists.weights[query * head.top + rank];
      context.fillStyle = cssColor(scale.color(weight));
      context.fillRect(plot.x(key), plot.y(query), width, height);
      if (fitsNumbers(plot)) writeValue(context, plot, query, key, weight, scale);
    }
  }
}

const fitsNumbers = ({ token }) => token[1] >= NUMBERED_CELL[0] && token[0] >= NUMBERED_CELL[1];

function writeValue(context, plot, query, key, value, scale) {
  const color = scale.color(value);
  if (!color) return;
  context.fillStyle = inkOn(color);
  context.textAlign = "center";
  const label = Math.abs(value) < 10 ? value.toFixed(2) : formatNumber(value);
  context.fillText(label, plot.x(key + 0.5), plot.y(query + 0.5));
}

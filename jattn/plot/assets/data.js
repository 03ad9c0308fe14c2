// The page's data, as jattn/plot/_packing.py wrote it. A head is unpacked when it is opened.

import { byId } from "./format.js";

export const data = JSON.parse(byId("data").textContent);
export const [queryCount, keyCount] = data.lengths;
export const queryTokens = data.queries;
export const keyTokens = data.readsItself ? data.queries : data.keys;

export const heads = data.layers
  .flatMap((layer, layerIndex) =>
    Array.from({ length: layer.heads }, (_, index) => ({
      layerIndex,
      name: layer.name ? `${layer.name}, head ${index}` : `head ${index}`,
      shortName: data.layers.length > 1 ? `${layerIndex}:${index}` : `${index}`,
    })),
  )
  .map((names, index) => ({ ...names, ...data.heads[index], index }));

const EXPONENT_BIAS = 128;
const MASKED_CELL = { value: -Infinity, coarse: false };

/** Items of four bytes. */
async function inflate(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const n = planes.length / 4;
  const words = new Int32Array(n);
  for (let i = 0; i < n; i++) {
    words[i] =
      planes[i] | (planes[n + i] << 8) | (planes[2 * n + i] << 16) | (planes[3 * n + i] << 24);
  }
  return words;
}

/** Each word holds a mantissa in its low half, and a power of ten in its high half. */
function toNumbers(words) {
  const numbers = new Float64Array(words.length);
  for (let i = 0; i < words.length; i++) {
    numbers[i] = ((words[i] << 16) >> 16) * 10 ** ((words[i] >> 16) - EXPONENT_BIAS);
  }
  return numbers;
}

async function unpackAll({ arrays, positions = {} }) {
  const entries = [
    ...Object.entries(arrays).map(async ([name, text]) => [name, toNumbers(await inflate(text))]),
    ...Object.entries(positions).map(async ([name, text]) => [name, await inflate(text)]),
  ];
  return Object.fromEntries(await Promise.all(entries));
}

/** A map or a thumbnail. Its blank cells are -Infinity: masked, or zero if no mask is known. */
export async function unpackMap(head, packed) {
  const arrays = await unpackAll(packed);
  if (!head.knowsMask) arrays.weights = arrays.weights.map((x) => (x === 0 ? -Infinity : x));
  return { ...packed, arrays, merged: packed.block[0] * packed.block[1] > 1 };
}

export async function unpackHead(head) {
  const [lists, map] = await Promise.all([unpackAll(head.lists), unpackMap(head, head.map)]);
  return { ...head, lists, map, top: lists.keys.length / queryCount };
}

/** The keys that a query reads most, best first. */
export function topKeys(head, query) {
  const keys = head.lists.keys.subarray(query * head.top, (query + 1) * head.top);
  return [...keys].filter((key) => key >= 0);
}

/** The map's cell that a query and a key lie in. It may be merged from several. */
export function blockAt({ map }, stage, query, key) {
  const [row, column] = [Math.floor(query / map.block[0]), Math.floor(key / map.block[1])];
  return { value: map.arrays[stage][row * map.shape[1] + column], coarse: map.coarse };
}

export const inKeyRange = ({ lists }, query, key) =>
  key >= lists.firstKey[query] && key < lists.endKey[query];

/**
 * The best that the page knows of one query and one key at a stage: `{ value, coarse }`, or
 * undefined. The map, the tooltip, the text and the table all read their numbers here.
 */
export function cellAt(head, stage, query, key) {
  const rank = topKeys(head, query).indexOf(key);
  if (rank >= 0) return { value: head.lists[stage][query * head.top + rank], coarse: false };
  if (!(stage in head.map.arrays)) return undefined;
  const block = blockAt(head, stage, query, key);
  if (!head.map.merged) return block;
  return block.value === -Infinity || !inKeyRange(head, query, key) ? MASKED_CELL : undefined;
}

/** The keys that have values of their own in a query's row, the listed ones first. */
export function storedKeys(head, stage, query) {
  const listed = topKeys(head, query);
  if (head.map.merged || !(stage in head.map.arrays)) return listed;
  return [...new Set([...listed, ...Array(keyCount).keys()])];
}

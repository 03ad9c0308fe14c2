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

async function unpack(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const n = planes.length / 4;
  const words = new Uint32Array(n);
  for (let i = 0; i < n; i++) {
    words[i] =
      planes[i] | (planes[n + i] << 8) | (planes[2 * n + i] << 16) | (planes[3 * n + i] << 24);
  }
  return new Float32Array(words.buffer);
}

async function unpackAll({ arrays }) {
  const entries = Object.entries(arrays).map(async ([name, text]) => [name, await unpack(text)]);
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

/** One query's value for one key at a stage, or undefined if the page holds only their block's. */
export function valueAt(head, stage, query, key) {
  const rank = topKeys(head, query).indexOf(key);
  if (rank >= 0) return head.lists[stage][query * head.top + rank];
  return head.map.merged ? undefined : head.map.arrays[stage]?.[query * keyCount + key];
}

/** A Map from key to value, for all the keys of a query whose values the page holds. */
export function knownValues(head, stage, query) {
  const matrix = head.map.merged ? undefined : head.map.arrays[stage];
  const values = new Map(matrix?.subarray(query * keyCount, (query + 1) * keyCount).entries());
  for (const [rank, key] of topKeys(head, query).entries()) {
    values.set(key, head.lists[stage][query * head.top + rank]);
  }
  return values;
}

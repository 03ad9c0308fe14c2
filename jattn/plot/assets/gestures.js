// Reads a mouse, a pen or fingers as pointing, picking, dragging and zooming.

import { clamp } from "./format.js";

const SLIP = { mouse: 3, pen: 6, touch: 10 }; // pixels that a click or a tap may move

const pointOf = (event) => ({ x: event.clientX, y: event.clientY });
const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

/** The middle of one or two pointers, and how far apart they are. */
function gripOf(pointers) {
  const [a, b = a] = pointers.values();
  return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, spread: distance(a, b) };
}

/**
 * Each action gets points `{ x, y }` in the window: `point(at)`, or null on leaving; `pick(at)`;
 * `drag(from, to)`; and `zoom(factor, at)`, which returns whether it changed anything.
 */
export function listenToGestures(target, actions) {
  listenToPointers(target, actions);
  listenToWheel(target, actions);
  target.addEventListener("dblclick", (event) => actions.zoom(3, pointOf(event)));
}

function listenToPointers(target, { point, pick, drag, zoom }) {
  const pressed = new Map();
  let dragged = false;
  let last = null; // a click's own coordinates are rounded
  target.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    last = pointOf(event);
    pressed.set(event.pointerId, last);
    dragged = pressed.size > 1;
    target.setPointerCapture(event.pointerId);
  });
  target.addEventListener("pointermove", (event) => {
    const [from, to] = [pressed.get(event.pointerId), pointOf(event)];
    if (!from) return point(to);
    dragged ||= distance(from, to) > (SLIP[event.pointerType] ?? SLIP.mouse);
    if (!dragged) return;
    const before = gripOf(pressed);
    const after = gripOf(pressed.set(event.pointerId, to));
    point(null);
    if (before.spread && after.spread) zoom(after.spread / before.spread, before);
    drag(before, after);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    target.addEventListener(type, (event) => pressed.delete(event.pointerId));
  }
  target.addEventListener("click", () => last && !dragged && pick(last));
  // A finger leaves as it lifts, so what it has tapped stays until the next touch or scroll.
  target.addEventListener("pointerleave", (event) => event.pointerType === "touch" || point(null));
  document.addEventListener("pointerdown", (event) => event.target === target || point(null));
  document.addEventListener("scroll", () => point(null));
  // One finger may scroll the page. Two are always a pinch of the map.
  const keepPinch = (event) => pressed.size > 1 && event.cancelable && event.preventDefault();
  target.addEventListener("touchmove", keepPinch, { passive: false });
}

/** Where there is a notebook or a page to scroll, the wheel zooms only after a click in the page. */
function listenToWheel(target, { point, zoom }) {
  let inUse = false;
  const setInUse = (value) => () => {
    inUse = value;
  };
  document.addEventListener("pointerdown", setInUse(true));
  target.addEventListener("focus", setInUse(true));
  window.addEventListener("blur", setInUse(false));
  const onWheel = (event) => {
    const alone = window === window.parent && document.body.scrollHeight <= window.innerHeight;
    if (!(alone || inUse || event.ctrlKey)) return;
    const zoomed = zoom(2 ** (-clamp(event.deltaY, -120, 120) / 200), pointOf(event));
    // With the whole map in view, scrolling down goes on to the notebook.
    if (zoomed || event.deltaY < 0 || event.ctrlKey) event.preventDefault();
    point(pointOf(event));
  };
  target.addEventListener("wheel", onWheel, { passive: false });
}

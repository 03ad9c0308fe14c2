// Lets the thumbnails fill the window, and gives it back.

import { byId } from "./format.js";

let layoutChanged = false; // since the first click of a double click

const isExpanded = () => document.body.classList.contains("expanded");

export function setExpanded(expanded) {
  layoutChanged ||= expanded !== isExpanded();
  document.body.classList.toggle("expanded", expanded);
  byId("expand").ariaPressed = String(expanded);
}

/** A second click would land on whatever the first has moved under the pointer. */
function dropLaterClick(event) {
  if (event.detail < 2) layoutChanged = false;
  else if (layoutChanged) {
    event.preventDefault();
    event.stopPropagation();
  }
}

export function listenToExpand(onChange) {
  const change = (expanded) => {
    setExpanded(expanded);
    onChange();
  };
  byId("expand").addEventListener("click", () => change(!isExpanded()));
  document.addEventListener("keydown", ({ key }) => {
    if (key === "Escape" && isExpanded() && !byId("help").matches(":popover-open")) change(false);
  });
  for (const type of ["mousedown", "click", "dblclick"]) {
    document.addEventListener(type, dropLaterClick, { capture: true });
  }
}

// Binding keys, clicks and forms to the actions.

import { actions, changeClass, give, isUnsaved, moveTo, paint, poll, show } from "./actions.js";
import { $ } from "./dom.js";
import { drawGrid, placeAfter, placeOf } from "./grid.js";
import { classNames, state } from "./state.js";

const POLL = 1000; // milliseconds
const KEYS = {
  enter: "next", u: "undo", s: "skip", x: "none", m: "like", z: "zoom", n: "type", "?": "help",
  " ": "tick", a: "tickAll", escape: "tickNone", delete: "clear", backspace: "clear",
};

const focusGrid = () => $("#grid").focus({ preventScroll: true });

function between(first, last) {
  return Array.from({ length: Math.abs(last - first) + 1 }, (_, step) => Math.min(first, last) + step);
}

// Return what a key does, or nothing if it is the browser's own.
function actionOf({ key, code, target, ctrlKey, metaKey, altKey, shiftKey }) {
  if (!state.status || altKey || target.matches("input") || $("#help").open || $("#run").open) return;
  if (ctrlKey || metaKey) return key === "z" && actions.undo;
  const isNative = (target.matches("button") && ["Enter", " "].includes(key)) || ($("#zoom").open && key === "Escape");
  if (isNative) return;
  if (key.startsWith("Arrow")) {
    return () => {
      const place = placeAfter(key);
      moveTo(place, shiftKey ? [...state.ticked, ...between(state.cursor, place)] : state.ticked);
    };
  }
  const digit = /^\d$/.test(key) ? key : /^Digit(\d)$/.exec(code)?.[1]; // some keyboards need Shift for a digit
  const name = digit && classNames()[(Number(digit) + 9) % 10];
  return name ? () => give(name) : actions[KEYS[key.toLowerCase()]];
}

document.onkeydown = (event) => {
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action(); // a key that is held labels only once
};

document.addEventListener("click", ({ target, detail }) => {
  const button = target.closest("button");
  if (!button) return;
  // After a click of the mouse, Enter must not press the same button again.
  if (detail && document.activeElement === button) focusGrid();
  if (button.dataset.do) actions[button.dataset.do]();
  if (button.dataset.view) show({ kind: button.dataset.view });
});

$("#grid").onclick = ({ target, shiftKey, ctrlKey, metaKey }) => {
  const place = placeOf(target);
  if (place < 0) return;
  const ticks = ctrlKey || metaKey || target.matches(".tick");
  if (shiftKey) moveTo(place, [...state.ticked, ...between(state.cursor, place)]);
  else moveTo(place, ticks ? state.ticked.symmetricDifference(new Set([place])) : []);
  if (target.matches(".enlarge")) actions.zoom();
};
$("#grid").ondblclick = ({ target }) => target.matches("img") && actions.zoom();

$("#new-class").onsubmit = (event) => {
  event.preventDefault();
  const name = $("#new-class input").value.trim();
  event.target.reset();
  if (classNames().includes(name)) give(name);
  else changeClass(null, name);
  focusGrid();
};

$("#find").onsubmit = (event) => {
  event.preventDefault();
  show({ kind: "find", of: $("#find input").value });
  focusGrid();
};

$("#bands input").onchange = ({ target }) => {
  state.bands = target.value;
  drawGrid();
  paint();
};
$("#bands input").onkeydown = ({ key }) => key === "Enter" && $("#zoom button").focus();
$("#zoom").onclose = $("main").onscroll = window.onscroll = window.onresize = paint;

window.onbeforeunload = (event) => {
  if (isUnsaved()) event.preventDefault();
};

focusGrid();
while (true) {
  await poll();
  await new Promise((resume) => setTimeout(resume, POLL));
}

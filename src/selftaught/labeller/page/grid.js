// The images on screen, the cursor among them, and the enlarged one.

import { $, element } from "./dom.js";
import { colourOf, hasLabel, isOpen, pictureOf, present, state } from "./state.js";

let figures = [];

export function drawGrid() {
  figures = state.cards.map(figureOf);
  const groups = Map.groupBy(figures, (_, at) => JSON.stringify(headingOf(state.cards[at])));
  const sections = [...groups].map(([heading, members]) => {
    const { title, note, className } = JSON.parse(heading);
    const top = title && element("h3", { title }, title, note && element("span", { className: "note" }, note));
    return element("section", { className: `group ${className}`, role: "group" }, top, element("div", {}, ...members));
  });
  $("#grid").replaceChildren(...sections);
}

// Bring each figure up to date without making it again. `unsaved` has the names that are not on disk yet.
export function paintGrid(unsaved) {
  state.cards.forEach((card, at) => {
    const looks = { cursor: at === state.cursor, ticked: state.ticked.has(at), saving: unsaved.has(card.name) };
    looks.skipped = card.answer.picked === "skipped";
    figures[at].className = present(looks).join(" ");
    figures[at].ariaSelected = looks.ticked;
    figures[at].lastChild.replaceChildren(...tagsOf(card));
  });
  $("#grid").setAttribute("aria-activedescendant", `card${state.cursor}`);
  if ($("#zoom").open) paintZoom();
}

function headingOf(card) {
  if (state.view.kind !== "next") return { className: "whole" };
  if (card.random) return { title: "Picked at random", note: "these measure the accuracy", className: "whole" };
  if (!card.guess) return { title: "Typical and varied", className: "whole" };
  const names = present(card.guess);
  return { title: `${names.join(" + ") || "None of these"}?`, className: colourOf(names[0]) };
}

function figureOf(card, at) {
  return element(
    "figure",
    { id: `card${at}`, role: "option", title: card.name },
    element("img", { src: pictureOf(card), alt: card.name, draggable: false }),
    element("button", { className: "tick", tabIndex: -1, ariaLabel: "Choose" }, "✓"),
    element("button", { className: "enlarge", tabIndex: -1, ariaLabel: "Enlarge" }, "⤢"),
    element("figcaption"),
  );
}

function tagsOf(card) {
  const tags = (marks, kind, end) =>
    (present(marks).length ? present(marks) : ["none"]).map((name) =>
      element("span", { className: `${kind} ${colourOf(name)}` }, name + end),
    );
  const given = hasLabel(card) ? tags(card.answer.marks, "label", "") : [];
  const showsGuess = card.guess && (state.view.kind === "suspect" || ($("#zoom").open && isOpen(card)));
  const skipped = card.answer.picked === "skipped" ? [element("span", { className: "guess c-1" }, "skipped")] : [];
  return [...given, ...skipped, ...(showsGuess ? tags(card.guess, "guess", "?") : [])];
}

export const placeOf = (target) => figures.indexOf(target.closest("figure"));

// Return the place that an arrow key leads to. Rows are ragged, so up and down go by what is nearest on screen.
export function placeAfter(arrow) {
  const step = arrow === "ArrowLeft" || arrow === "ArrowUp" ? -1 : 1;
  if (arrow === "ArrowLeft" || arrow === "ArrowRight") return Math.max(0, Math.min(figures.length - 1, state.cursor + step));
  const boxes = figures.map((figure) => figure.getBoundingClientRect());
  const here = boxes[state.cursor];
  const distances = boxes.map(({ x, y }) => {
    const rows = Math.round((step * (y - here.y)) / here.height);
    return rows > 0 ? 1e5 * rows + Math.abs(x - here.x) : Infinity;
  });
  const least = Math.min(...distances);
  return least < Infinity ? distances.indexOf(least) : state.cursor;
}

export const revealCursor = (block = "nearest") => figures[state.cursor]?.scrollIntoView({ block });

// Tell whether the page has been scrolled far enough to show most of the image at this place.
export function isReached(place) {
  const { top, height } = figures[place].getBoundingClientRect();
  return top + 0.75 * height <= $("footer").getBoundingClientRect().top;
}

export function toggleZoom() {
  if ($("#zoom").open) return $("#zoom").close();
  if (!state.cards.length) return;
  state.ticked.clear(); // keys then act on the image that is shown
  $("#zoom").showModal();
}

function paintZoom() {
  const card = state.cards[state.cursor];
  if (!card) return $("#zoom").close();
  $("#zoom-name").textContent = [card.name, ...tagsOf(card).map((tag) => tag.textContent)].join("  ·  ");
  const picture = $("#zoom img");
  if (picture.getAttribute("src") !== pictureOf(card, true)) {
    Object.assign(picture, { src: pictureOf(card, true), alt: card.name, className: "", style: "" });
  }
}

// A click goes between the whole image and its pixels, around the place that was clicked.
$("#zoom img").onclick = ({ target: picture, offsetX, offsetY }) => {
  const frame = picture.parentNode;
  const fitted = Math.min(frame.clientWidth / picture.naturalWidth, frame.clientHeight / picture.naturalHeight);
  const scale = Math.max(1, 2 * fitted);
  const x = (offsetX - (frame.clientWidth - fitted * picture.naturalWidth) / 2) / fitted;
  const y = (offsetY - (frame.clientHeight - fitted * picture.naturalHeight) / 2) / fitted;
  picture.style.width = picture.classList.toggle("full") ? `${scale * picture.naturalWidth}px` : "";
  frame.scrollTo(scale * x - frame.clientWidth / 2, scale * y - frame.clientHeight / 2);
};

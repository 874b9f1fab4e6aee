// What the page knows. A card is an image's name and answer, and perhaps the model's guess; see active/screens.py.

export const state = {
  status: null, // as the server last gave it
  view: { kind: "next", of: "", start: 0 },
  cards: [],
  more: false, // the view goes on beyond these cards
  cursor: 0,
  ticked: new Set(), // places among the cards
  bands: "", // to show, of many
};

export const classNames = () => state.status.classes.map((entry) => entry.name);

export const colourOf = (name) => `c${classNames().indexOf(name) % 10}`;

export const present = (marks) => Object.keys(marks).filter((name) => marks[name]);

export const hasLabel = (card) => Object.keys(card.answer.marks).length > 0;

export const isOpen = (card) => !hasLabel(card) && card.answer.picked !== "skipped";

// The cards that a key or a button acts on: those that are ticked, or else the one under the cursor.
export const chosen = () => state.cards.filter((_, at) => (state.ticked.size ? state.ticked.has(at) : at === state.cursor));

export const pictureOf = (card, full = false) =>
  `image?${new URLSearchParams({ name: card.name, bands: state.bands, full })}`;

// What the user can do, whether by key or by mouse.

import { $, counted, notify } from "./dom.js";
import { drawGrid, isReached, paintGrid, revealCursor, toggleZoom } from "./grid.js";
import { drawPanels } from "./panels.js";
import { ask, Outbox, Refused } from "./server.js";
import { chosen, classNames, hasLabel, isOpen, state } from "./state.js";

const HISTORY = `${location.pathname}history`;
const UNDONE_AT_MOST = 50;
const HINTS = {
  class: (name) => `Labelled ${name}, the latest first.`,
  like: (name) => `Unlabelled images that are most like ${name}. Label those that belong, and look again.`,
  suspect: () => "Labels that the model disagrees with, the most suspect first. Correct those that are wrong.",
  unfamiliar: () => "Unlabelled images that are least like the rest: faults, strays, or a class that you lack.",
  skipped: () => "Images that you skipped.",
  find: (text) => `Files with “${text}” in their name. Choose one, and ask for more like it.`,
};

let history = JSON.parse(sessionStorage.getItem(HISTORY)) ?? []; // for undo: each step's changes, and its screen
let trouble = ""; // why the server cannot be reached, or cannot write
let loading = null; // the view that was last asked for, until it has come

const outbox = new Outbox(
  (reply, changes) => {
    setTrouble("");
    if (reply instanceof Refused) {
      notify(`Not saved: ${reply.message}`);
      reply = { answers: Object.fromEntries(changes.map(({ name, was }) => [name, was])) };
    } else if (reply.conflicts.length) {
      notify(`${counted(reply.conflicts.length, "image")} had been labelled elsewhere meanwhile, and kept that label.`);
    }
    for (const [name, answer] of Object.entries(reply.answers ?? {})) {
      const card = state.cards.find((card) => card.name === name);
      if (card && !outbox.names.has(name)) card.answer = answer;
    }
    paint();
  },
  (error) => setTrouble(error.message),
);

export const isUnsaved = () => outbox.batches.length > 0;

function setTrouble(message) {
  if (message !== trouble) notify(message);
  trouble = message;
  paint();
}

export async function poll() {
  try {
    const status = await ask("status");
    if (status.restored > (state.status?.restored ?? Infinity)) {
      notify(`Another program saved an older copy of ${status.sheet}. Its edits are kept, and your later labels are back in it.`);
    }
    const grew = status.embedded > (state.status?.embedded ?? -1);
    state.status = status;
    drawPanels(forClasses);
    if (!isUnsaved()) setTrouble("");
    if (grew && !state.cards.length && !loading) await show(state.view);
  } catch (error) {
    setTrouble(error.message);
  }
}

export function paint() {
  if (!state.status) return;
  const unsaved = outbox.names;
  paintGrid(unsaved);
  const waiting = trouble ? `${counted(unsaved.size, "change")} not saved yet` : "Saving…";
  $("#saved").textContent = unsaved.size ? waiting : `${counted(state.status.labelled, "image")} labelled, all saved`;
  $("#saved").classList.toggle("late", Boolean(trouble && unsaved.size));
  $("#undo").disabled = !history.length;
  $("#grid").ariaBusy = Boolean(loading);
  $("#next span").textContent = nextStep();
  $("#hint").textContent = hint();
  for (const tab of document.querySelectorAll("[data-view]")) tab.ariaCurrent = tab.dataset.view === state.view.kind || null;
}

// A guess that is still below the edge of the window has not been checked, so it is never confirmed.
const awaitsCheck = (card) => state.view.kind === "next" && card.guess && isOpen(card);
const guessed = () => state.cards.filter((card, at) => awaitsCheck(card) && isReached(at));

function nextStep() {
  const count = guessed().length;
  if (count) return `Confirm ${count} ${count === 1 ? "guess" : "guesses"}`;
  if (state.cards.some(awaitsCheck)) return "Show the guesses";
  if (state.view.kind === "like") return "Look again";
  return state.view.kind === "next" || state.more ? "Next images" : "Back to labelling";
}

function hint() {
  const { view, cards, status } = state;
  if (!status.embedded) return "Reading the first images…";
  if (view.kind !== "next") return HINTS[view.kind](view.of) + (cards.length ? "" : " There are none.");
  if (!cards.length) return status.embedded < status.images ? "Reading more images…" : "Every image has an answer.";
  if (status.classes.length < 2) return "Add your classes. Then press a class's number to label the framed image.";
  if (!cards.some((card) => card.guess)) return "Press a class's number to label the framed image, or tick several first.";
  return "Label the random images, and correct any wrong guess. Then confirm the rest.";
}

function setScreen(screen) {
  Object.assign(state, screen, { ticked: new Set() });
  drawGrid();
  paint();
}

export async function show({ kind, of = "", start = 0 }) {
  const view = (loading = { kind, of, start });
  paint();
  try {
    await outbox.sent; // the choice depends on those labels
    const screen = await ask(`screen?${new URLSearchParams(view)}`);
    if (loading !== view) return;
    setScreen({ ...screen, view, cursor: 0 });
    $("main").scrollTo(0, 0);
    window.scrollTo(0, 0);
  } catch (error) {
    if (error instanceof Refused) notify(error.message);
    else setTrouble(error.message);
  } finally {
    if (loading === view) loading = null;
    paint();
  }
}

function keepHistory(steps) {
  history = steps.slice(-UNDONE_AT_MOST);
  sessionStorage.setItem(HISTORY, JSON.stringify(history));
}

function send(changes) {
  outbox.add(changes);
  const latest = outbox.sent;
  latest.then(() => latest === outbox.sent && poll());
}

// Give each of the cards the marks that `marksOf` returns for it, as one step that can be undone.
function answer(cards, marksOf, unlabelled = "") {
  if (!cards.length) return;
  const changes = cards.map((card) => {
    const marks = marksOf(card);
    const picked = Object.keys(marks).length ? (card.random ? "at random" : "") : unlabelled;
    return { name: card.name, was: card.answer, now: { marks, picked } };
  });
  const { view, more, cursor } = state;
  keepHistory([...history, { changes, screen: structuredClone({ view, more, cursor, cards: state.cards }) }]);
  cards.forEach((card, at) => (card.answer = changes[at].now));
  if (!trouble) notify("");
  send(changes);
  paint();
}

// Go on to the next image that has no answer, or else just to the next.
function advance() {
  const from = Math.max(...(state.ticked.size ? state.ticked : [state.cursor])) + 1;
  const open = state.cards.findIndex((card, at) => at >= from && isOpen(card));
  moveTo(open >= 0 ? open : Math.min(from, state.cards.length - 1));
}

export function moveTo(place, ticked = []) {
  Object.assign(state, { cursor: Math.max(0, place), ticked: new Set(ticked) });
  paint();
  revealCursor();
}

const noMarks = () => Object.fromEntries(classNames().map((name) => [name, false]));
const guessShown = (card) => (state.view.kind === "next" ? card.guess : null);
const marksShown = (card) => ({ ...noMarks(), ...(hasLabel(card) ? card.answer.marks : guessShown(card)) });

export function give(name) {
  if (state.status.several) {
    const value = !chosen().every((card) => marksShown(card)[name] === true);
    return answer(chosen(), (card) => ({ ...marksShown(card), [name]: value }));
  }
  answer(chosen(), () => ({ [name]: true }));
  advance();
}

export async function changeClass(old, name) {
  if (!trouble) await outbox.sent;
  try {
    state.status = await ask("classes", { old, new: name });
  } catch (error) {
    return notify(error.message);
  }
  notify("");
  drawPanels(forClasses);
  if (old === null) return paint();
  keepHistory([]); // its steps have the old name
  await show(state.view.kind === "class" ? { kind: "next" } : state.view);
}

const forClasses = {
  give,
  show: (name) => show({ kind: "class", of: name }),
  rename: changeClass,
  remove: (name) => changeClass(name, null),
};

export const actions = {
  next() {
    if (loading || $("#zoom").open) return; // it would confirm guesses that are not in sight
    const { view, cards, status } = state;
    // With several labels, this also says that the labelled images lack the classes that were made since.
    const lacking = (card) => hasLabel(card) && classNames().some((name) => !Object.hasOwn(card.answer.marks, name));
    const partial = status.several && view.kind === "next" ? cards.filter(lacking) : [];
    answer([...guessed(), ...partial], (card) => (status.several ? marksShown(card) : card.guess));
    if (cards.some(awaitsCheck)) {
      moveTo(cards.findIndex(awaitsCheck));
      return revealCursor("start");
    }
    if (view.kind === "like") return show(view);
    // Images that have just left the view no longer push the others down.
    const stays = { class: (card) => card.answer.marks[view.of], skipped: (card) => !hasLabel(card), unfamiliar: isOpen };
    const start = view.start + cards.filter(stays[view.kind] ?? (() => true)).length;
    return show(state.more ? { ...view, start } : { kind: "next" });
  },
  undo() {
    const step = history.at(-1);
    if (!step) return;
    keepHistory(history.slice(0, -1));
    loading = null;
    send(step.changes.map(({ name, was, now }) => ({ name, was: now, now: was })));
    setScreen(step.screen);
  },
  skip() {
    answer(chosen(), () => ({}), "skipped");
    advance();
  },
  none() {
    if (!state.status.several) return;
    answer(chosen(), noMarks);
    advance();
  },
  clear: () => answer(chosen(), () => ({})),
  like: () => state.cards.length && show({ kind: "like", of: state.cards[state.cursor].name }),
  zoom() {
    toggleZoom();
    paint();
  },
  tick: () => moveTo(state.cursor, state.ticked.symmetricDifference(new Set([state.cursor]))),
  tickAll: () => moveTo(state.cursor, state.cards.keys()),
  tickNone: () => moveTo(state.cursor),
  type: () => $("#new-class input").focus(),
  help: () => $("#help").showModal(),
  async finish() {
    await outbox.sent;
    await ask("finish", {}).catch((error) => notify(error.message));
    await poll();
    if (!trouble) $("#run").showModal();
  },
  async stop() {
    await outbox.sent;
    await ask("stop", {}).catch((error) => notify(error.message));
  },
};

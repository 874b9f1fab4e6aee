// All that shows the server's status: the classes, the accuracy, the progress, and the finished run.

import { $, counted, element, percent } from "./dom.js";
import { colourOf, state } from "./state.js";

const drawn = new Map();

// `on` has the functions give, show, rename and remove, which take a class's name.
export function drawPanels(on) {
  const { status } = state;
  document.title = `Label ${status.sheet}`;
  document.body.style.setProperty("--shape", status.shape);
  $("#sheet").textContent = status.sheet;
  $("#none").hidden = !status.several;
  $("#bands").hidden = status.bands <= 3;
  $("#reading").hidden = status.embedded === status.images;
  $("#reading span").textContent = `Read ${status.embedded.toLocaleString("en")} of ${counted(status.images, "image")}`;
  Object.assign($("#reading progress"), { max: status.images, value: status.embedded });
  if (!$("#classes input")) redraw("#classes", status.classes, () => status.classes.map((entry, at) => row(entry, at, on)));
  const names = status.classes.map((entry) => entry.name);
  redraw("#names", names, () => names.map((value) => element("option", { value })));
  redraw("#chips", names, () => [
    ...names.map((name) => element("button", { className: `button ${colourOf(name)}`, onclick: () => on.give(name) }, name)),
    element("button", { className: "button c-1", onclick: () => $("#new-class input").focus() }, "New class"),
  ]);
  redraw("#accuracy", status.progress, () => accuracy(status.progress));
  redraw("#run > div", status.run, () => run(status.run));
}

// Only what has changed is made again, or the focus would be lost at every poll.
function redraw(selector, data, make) {
  if (drawn.get(selector) !== JSON.stringify(data)) $(selector).replaceChildren(...make().filter(Boolean));
  drawn.set(selector, JSON.stringify(data));
}

function row({ name, count }, at, on) {
  const button = (className, title, onclick, ...content) =>
    element("button", { className: `plain ${className}`, title, ariaLabel: title, onclick }, ...content);
  const key = element("kbd", { className: "key" }, at < 10 && String((at + 1) % 10));
  const item = element(
    "li",
    { className: colourOf(name) },
    button("give", `Label as ${name}`, () => on.give(name), key, element("span", {}, name)),
    count
      ? button("note count", `Show the ${counted(count, "image")} of ${name}`, () => on.show(name), String(count))
      : button("note", `Remove ${name}`, () => on.remove(name), "×"),
    button("note", `Rename ${name}`, () => editName(item, name, on), "✎"),
  );
  return item;
}

function editName(item, name, on) {
  const input = element("input", { value: name, ariaLabel: `New name of ${name}` });
  input.onkeydown = ({ key }) => {
    if (key === "Escape") input.value = name;
    if (key === "Escape" || key === "Enter") $("#grid").focus({ preventScroll: true });
  };
  input.onblur = () => {
    input.onblur = null;
    input.remove();
    drawn.delete("#classes");
    drawPanels(on);
    if (input.value !== name) on.rename(name, input.value);
  };
  item.replaceChildren(input);
  input.select();
}

function accuracy({ accuracy: found, random, needed, changed, levelled }) {
  const title = element("h3", {}, state.status.several ? "Images with every label right" : "Accuracy");
  const note = (text) => element("p", { className: "note" }, text);
  if (!found) {
    return [title, note(random < needed ? `It shows after ${needed} of the images picked at random; you have labelled ${random}.` : "It shows once there is a model.")];
  }
  const range = element("i", { style: `left: ${100 * found.low}%; width: ${100 * (found.high - found.low)}%` });
  const likely = element("span", { className: "note" }, `likely ${Math.round(100 * found.low)} to ${percent(found.high)}`);
  const trend = changed !== null && `The last third of your labels changed ${percent(changed)} of the guesses.`;
  return [
    title,
    element("p", { className: "figure" }, percent(found.value), likely),
    element("div", { className: "interval" }, range, element("b", { style: `left: ${100 * found.value}%` })),
    note(`On ${found.images} images of this folder, picked at random, each guessed without its own label.`),
    levelled && element("p", { className: "levelled" }, "More labels have stopped helping. You can finish."),
    trend && note(levelled ? trend : `${trend} More may still help.`),
  ];
}

function run({ stage, message, folder, command }) {
  const title = (text) => element("h2", {}, text);
  const text = (...content) => element("p", {}, ...content);
  if (stage === "failed") return [title("There is no classifier yet"), element("p", { className: "warning" }, message)];
  if (stage !== "done") return [title("Making the classifier"), text("This takes a few minutes at most."), element("progress")];
  return [
    title("The classifier is ready"),
    text(message),
    text("It is in ", element("code", {}, folder), ". ", element("a", { href: "report", target: "_blank" }, "Read its report"), ", or label all the images with it:"),
    element("pre", {}, command),
  ];
}

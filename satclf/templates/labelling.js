"use strict";
// Names and ids reach the document only through textContent and value, so they are never parsed as HTML.
const getElement = (id) => document.getElementById(id);
const page = JSON.parse(getElement("state").textContent);
const tiles = [...document.querySelectorAll(".tile")]; // In display order. Selections index this array.
const MAX_UNDO_COUNT = 200;
const FORMULA = /^(?='*\s*[=+\-@]|[\t\r])/; // As in satclf.utils.file_io.

// `edits` maps a table row to its class names, or to null if it is skipped.
let work = { classes: [...page.classes], edits: {}, history: [], isSaved: true };
let selection = new Set();
let current = 0;
let anchor = 0;

const getRow = (index) => Number(tiles[index].dataset.row);
const getLabels = (row) => work.edits[row] ?? page.labels[row];
const isPending = (index) => !(getRow(index) in work.edits);
const normaliseName = (name) => name.normalize("NFKC").toLowerCase().replace(/\s/g, "");
const getColour = (name) => `hsl(${(work.classes.indexOf(name) * 137.5 + 100) % 360} 70% 80%)`;

function readWork() {
  try {
    work = JSON.parse(localStorage.getItem(page.storageKey)) ?? work;
  } catch {
    getElement("storage-alert").hidden = false;
  }
}

function storeWork() {
  try {
    localStorage.setItem(page.storageKey, JSON.stringify(work));
  } catch {
    getElement("storage-alert").hidden = false;
  }
}

function createElement(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function render() {
  const counts = new Map(work.classes.map((name) => [name, 0]));
  tiles.forEach((tile, index) => {
    const row = getRow(index);
    const labels = getLabels(row);
    const isSkipped = work.edits[row] === null;
    const isLabelled = !isPending(index) && !isSkipped;
    const suggestion = page.suggestions[row].join(", ");
    labels.forEach((name) => counts.set(name, counts.get(name) + 1));
    tile.ariaSelected = selection.has(index);
    tile.classList.toggle("current", index === current);
    tile.classList.toggle("labelled", isLabelled);
    tile.classList.toggle("skipped", isSkipped);
    tile.style.setProperty("--colour", isLabelled && labels.length ? getColour(labels[0]) : null);
    const pendingText = labels.length ? `was ${labels[0]}` : suggestion && `${suggestion}?`;
    const text = isLabelled ? labels.join(", ") || "no tag" : pendingText;
    tile.querySelector("figcaption").textContent = isSkipped ? "skipped" : text;
  });
  getElement("classes").replaceChildren(
    ...work.classes.map((name, index) => {
      const button = document.createElement("button");
      const key = index < 10 ? [createElement("kbd", (index + 1) % 10)] : [];
      button.append(...key, createElement("span", name), createElement("b", counts.get(name)));
      button.style.setProperty("--colour", getColour(name));
      button.onclick = () => assignClass(name);
      return button;
    }),
  );
  getElement("class-names").replaceChildren(...work.classes.map((name) => new Option(name, name)));
  const edits = Object.values(work.edits);
  const skippedCount = edits.filter((labels) => labels === null).length;
  getElement("progress").textContent =
    `${edits.length - skippedCount} of ${tiles.length} labelled, ${skippedCount} skipped\n${selection.size} selected` +
    (work.isSaved ? "" : " · not saved yet");
  getElement("preview").firstElementChild.src = tiles[current].querySelector("img").src;
  getElement("description").textContent = `${tiles[current].dataset.id}\n${tiles[current].dataset.note}`;
  getElement("undo").disabled = !work.history.length;
  getElement("accept").hidden = !page.isMultilabel && !page.suggestions.some((names) => names.length);
}

function select(indices, index = indices[0]) {
  selection = new Set(indices);
  current = index;
  tiles[current].scrollIntoView({ block: "nearest" });
  render();
}

function moveTo(index, isExtending = false) {
  index = Math.max(0, Math.min(tiles.length - 1, index));
  anchor = isExtending ? anchor : index;
  const start = Math.min(anchor, index);
  select(Array.from({ length: Math.abs(index - anchor) + 1 }, (_, offset) => start + offset), index);
}

function findVerticalNeighbour(direction) {
  const origin = tiles[current].getBoundingClientRect();
  const distances = tiles.map((tile) => {
    const { top, left } = tile.getBoundingClientRect();
    const rise = (top - origin.top) * direction;
    return rise > 1 ? rise * 1000 + Math.abs(left - origin.left) : Infinity;
  });
  const minimum = Math.min(...distances);
  return minimum === Infinity ? current : distances.indexOf(minimum);
}

function selectGroup(section) {
  const indices = [...tiles.keys()].filter((index) => section.contains(tiles[index]));
  const pending = indices.filter(isPending);
  anchor = pending[0] ?? indices[0];
  select(pending.length ? pending : indices);
}

/** Set each selected row to `getEdit(row)`: class names, null to skip it, or undefined to reset it. */
function editSelection(getEdit, shouldAdvance = true, newClass = null) {
  const indices = [...selection].sort((first, second) => first - second);
  const previous = Object.fromEntries(indices.map(getRow).map((row) => [row, work.edits[row]]));
  work.history = [...work.history, { indices, previous, classCount: work.classes.length }].slice(-MAX_UNDO_COUNT);
  work.classes.push(...(newClass === null ? [] : [newClass]));
  commitEdits(indices, getEdit);
  // A chip that was removed from a group's selection is next.
  const pending = [...tiles.keys()].filter(isPending);
  const next = pending.find((index) => index > indices[0]) ?? pending[0];
  if (shouldAdvance) moveTo(next ?? current);
  else render();
}

function commitEdits(indices, getEdit) {
  for (const row of indices.map(getRow)) {
    work.edits[row] = getEdit(row);
    if (work.edits[row] === undefined) delete work.edits[row];
  }
  work.isSaved = false;
  storeWork();
}

function assignClass(name) {
  const newClass = work.classes.includes(name) ? null : name;
  if (!page.isMultilabel) return editSelection(() => [name], true, newClass);
  const isRemoving = [...selection].every((index) => getLabels(getRow(index)).includes(name));
  const toggleTag = (row) => [...getLabels(row).filter((tag) => tag !== name), ...(isRemoving ? [] : [name])];
  editSelection(toggleTag, false, newClass);
}

function acceptSuggestions() {
  if (page.isMultilabel) editSelection((row) => work.edits[row] ?? page.suggestions[row]);
  else if (!getElement("accept").hidden) editSelection((row) => page.suggestions[row]);
}

function undoEdit() {
  const step = work.history.pop();
  if (!step) return;
  work.classes.length = step.classCount;
  commitEdits(step.indices, (row) => step.previous[row]);
  anchor = step.indices[0];
  select(step.indices);
}

function saveTable() {
  const formatLabel = (row) =>
    page.isMultilabel && work.edits[row] ? JSON.stringify(work.edits[row]) : (getLabels(row)[0] ?? "");
  const quote = (cell) => (/[",;\t|\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  // The other cells were escaped when the page was written.
  const column = page.header.indexOf("label");
  const rows = page.rows.map((cells, row) => cells.with(column, formatLabel(row).replace(FORMULA, "'")));
  const text = [page.header, ...rows].map((cells) => `${cells.map(quote).join(",")}\n`).join("");
  // Without a byte order mark, Excel does not read UTF-8.
  const blob = new Blob([/[^\0-\x7f]/.test(text) ? "\ufeff" : "", text], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: page.downloadName }).click();
  work.isSaved = true;
  storeWork();
  render();
}

const skipSelection = () => editSelection(() => null);
const resetSelection = () => editSelection(() => undefined, false);
const selectCurrentGroup = () => selectGroup(tiles[current].closest("section"));
const toggleZoom = () => getElement("preview").classList.toggle("zoomed");
const KEY_ACTIONS = {
  arrowleft: (event) => moveTo(current - 1, event.shiftKey),
  arrowright: (event) => moveTo(current + 1, event.shiftKey),
  arrowup: (event) => moveTo(findVerticalNeighbour(-1), event.shiftKey),
  arrowdown: (event) => moveTo(findVerticalNeighbour(1), event.shiftKey),
  escape: () => moveTo(current),
  enter: acceptSuggestions,
  backspace: resetSelection,
  delete: resetSelection,
  a: selectCurrentGroup,
  n: () => getElement("class-name").focus(),
  s: skipSelection,
  u: undoEdit,
  z: toggleZoom,
};
const CONTROL_KEY_ACTIONS = { a: selectCurrentGroup, s: saveTable, z: undoEdit };

document.addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase();
  const hasControl = event.ctrlKey || event.metaKey;
  if (event.target.matches("input") && !(hasControl && key === "s")) {
    if (key === "escape") event.target.blur();
    return;
  }
  if (event.altKey || (event.target.matches("button") && key === "enter")) return;
  // The code finds the number row on layouts whose digits need Shift.
  const digit = /^\d$/.test(key) ? key : /^Digit(\d)$/.exec(event.code)?.[1];
  const name = digit && work.classes[(Number(digit) + 9) % 10];
  const action = hasControl ? CONTROL_KEY_ACTIONS[key] : name ? () => assignClass(name) : KEY_ACTIONS[key];
  if (!action) return;
  event.preventDefault();
  action(event);
});

// A clicked control would otherwise keep the focus, and take the next key.
document.addEventListener("click", (event) => event.detail && event.target.closest("button, #brightness")?.blur());

tiles.forEach((tile, index) => {
  tile.onclick = (event) => {
    if (!event.ctrlKey && !event.metaKey) return moveTo(index, event.shiftKey);
    const others = [...selection].filter((selected) => selected !== index);
    anchor = index;
    select(selection.has(index) && others.length ? others : [...others, index], index);
  };
});
for (const button of document.querySelectorAll(".select-group")) {
  button.onclick = () => selectGroup(button.closest("section"));
}
getElement("class-form").onsubmit = (event) => {
  event.preventDefault();
  const input = getElement("class-name");
  const name = input.value.replace(/[\s\p{Cc}]+/gu, " ").trim();
  input.value = "";
  input.blur();
  if (name) assignClass(work.classes.find((known) => normaliseName(known) === normaliseName(name)) ?? name);
};
getElement("brightness").oninput = (event) => document.body.style.setProperty("--brightness", 2 ** event.target.value);
getElement("preview").onclick = toggleZoom;
getElement("save").onclick = saveTable;
getElement("accept").onclick = acceptSuggestions;
getElement("skip").onclick = skipSelection;
getElement("reset").onclick = resetSelection;
getElement("undo").onclick = undoEdit;
// The same page in another tab.
window.addEventListener("storage", (event) => event.key === page.storageKey && (readWork(), render()));
window.addEventListener("beforeunload", (event) => {
  if (!work.isSaved && !getElement("storage-alert").hidden) event.preventDefault();
});

readWork();
moveTo([...tiles.keys()].find(isPending) ?? 0);

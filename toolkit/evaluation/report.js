// The table of changed answers. Texts go in through textContent alone, so none is ever read as HTML.
"use strict";
const byId = (id) => document.getElementById(id);
const tasks = JSON.parse(byId("data").textContent);
const PAGE = 25;
const KINDS = ["worse", "better", "same"];

function offer(select, names, chosen) {
  select.replaceChildren(...names.map((name) => new Option(name)));
  select.selectedIndex = chosen;
}

function kind(before, after) {
  if (before === null || after === null || before === after) return "same";
  return after > before ? "better" : "worse";
}

function addAnswer(line, row, version) {
  const cell = line.insertCell();
  const score = row.scores[version];
  cell.textContent = row.answers[version];
  if (score === null) return;
  cell.className = { 0: "wrong", 1: "right" }[score] ?? "";
  const note = document.createElement("small");
  note.textContent = cell.className || `score ${Number(score.toPrecision(3))}`;
  cell.prepend(note);
}

function show(most) {
  const task = tasks[byId("task").selectedIndex];
  const [from, to] = [byId("from").selectedIndex, byId("to").selectedIndex];
  const changed = task.rows.filter((row) => row.at[from] !== row.at[to]);
  const of = (name) => changed.filter((row) => kind(row.scores[row.at[from]], row.scores[row.at[to]]) === name);
  const [worse, better, same] = KINDS.map(of);
  const wanted = byId("show").value ? of(byId("show").value) : [...worse, ...better, ...same];
  const listed = wanted.filter((row) => row.answers);
  byId("counts").textContent =
    `${changed.length} of ${task.count} answers changed: ${better.length} better, ${worse.length} worse, ` +
    `${same.length} with the same score.` +
    (listed.length < wanted.length ? ` This page holds the text of ${listed.length}; samples/ has them all.` : "");
  byId("from-title").textContent = `At ${task.iterations[from]}`;
  byId("to-title").textContent = `At ${task.iterations[to]}`;
  const body = byId("changes").tBodies[0];
  body.replaceChildren();
  for (const row of listed.slice(0, most)) {
    const line = body.insertRow();
    for (const text of [row.id, row.prompt, row.target]) line.insertCell().textContent = text;
    for (const index of [from, to]) addAnswer(line, row, row.at[index]);
  }
  byId("more").hidden = listed.length <= most;
  byId("more").onclick = () => show(most * 4);
}

function chooseTask() {
  const { iterations } = tasks[byId("task").selectedIndex];
  const best = iterations.indexOf(byId("best")?.textContent);
  offer(byId("from"), iterations, 0);
  offer(byId("to"), iterations, best > 0 ? best : iterations.length - 1);
  show(PAGE);
}

offer(byId("task"), tasks.map((task) => task.name), 0);
byId("task").onchange = chooseTask;
for (const id of ["from", "to", "show"]) byId(id).onchange = () => show(PAGE);
chooseTask();

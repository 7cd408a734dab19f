"use strict";
// Users' text reaches the page only as text nodes and attributes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 100, GROUP_PAGE = 10, GROUPS_PAGE = 25;
const MOSTLY_WRONG = "#e5484d", SOME_WRONG = "#f5a524";
const CHANGE_TONES = { new: "bad", "probably new": "bad", fixed: "good" };
const [search, suite, show] = ["search", "suite", "show"].map((id) => document.getElementById(id));
const number = (value) => value.toLocaleString("en-US");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const outcomeOf = (row) => data.outcomes[data.outcome[row]];
const reasonOf = (row) => data.reasons[data.reason[row]];
const suiteOf = (row) => data.suites[data.suite[row]];

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function tone(outcome, failed) {
  if (!outcome) return "none";
  if (outcome === "passed") return "good";
  if (outcome === "not-run") return "warn";
  return failed ? "bad" : outcome === "flaky" ? "warn" : "plain";
}

const toneOf = (row) => tone(outcomeOf(row), row < data.failures);

// Only a page of items is ever built at once, however many there are.
function paged(parent, items, size, build, start = 0) {
  parent.append(...items.slice(start, start + size).map(build));
  const left = items.length - start - size;
  if (left <= 0) return;
  const more = make("button", "more", left > PAGE ? `Show ${PAGE} more of ${number(left)}` : `Show ${left} more`);
  more.onclick = () => {
    more.remove();
    paged(parent, items, PAGE, build, start + size);
  };
  parent.append(more);
}

function folded(className, summary, build) {
  const details = make("details", className, make("summary", "line", ...summary));
  details.addEventListener("toggle", () => details.append(build()), { once: true });
  return details;
}

function drawing({ rows }) {
  const canvas = make("canvas", "");
  canvas.height = rows.length;
  canvas.width = rows[0]?.length ?? 0;
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", "Where the wrong values lie");
  const pen = canvas.getContext("2d");
  rows.forEach((cells, y) => [...cells].forEach((cell, x) => {
    pen.fillStyle = cell === "#" ? MOSTLY_WRONG : SOME_WRONG;
    if (cell !== ".") pen.fillRect(x, y, 1, 1);
  }));
  return canvas;
}

function figure(picture) {
  const canvas = drawing(picture);
  canvas.style.height = `${Math.min(Math.max(picture.rows.length * 18, 72), 288)}px`;
  const key = [[MOSTLY_WRONG, "mostly wrong"], [SOME_WRONG, "some wrong"]].flatMap(([colour, text]) => {
    const swatch = make("i", "");
    swatch.style.background = colour;
    return [swatch, text];
  });
  const sides = [make("span", "across", picture.across), make("span", "down", picture.down)];
  return make("figure", "", ...sides, canvas, make("figcaption", "", ...key));
}

function past(row) {
  return data.runs.map(({ name, outcome: letters }) => {
    const outcome = data.outcomes[letters[row].toLowerCase()];
    return { name, outcome, tone: tone(outcome, letters[row] !== letters[row].toLowerCase()) };
  });
}

function strip(row) {
  if (!data.runs.length) return null;
  const runs = [...past(row), { name: "This run", outcome: outcomeOf(row), tone: toneOf(row) }];
  const marks = runs.map((run) => Object.assign(make("i", run.tone), { title: `${run.name}: ${run.outcome ?? "absent"}` }));
  return make("span", "history", ...marks);
}

function story(row) {
  const ran = past(row).filter((run) => run.tone === "good" || run.tone === "bad");
  if (!ran.length) return "";
  const passed = ran.filter((run) => run.tone === "good");
  const last = passed.length && row < data.failures ? `; last on ${passed.at(-1).name}` : "";
  return `passed in ${passed.length} of ${counted(ran.length, "earlier run")}${last}`;
}

function body(row) {
  const { detail, picture, rerun, ...notes } = data.more[row] ?? {};
  const seconds = data.seconds[row];
  const facts = Object.entries({ suite: suiteOf(row), took: seconds === null ? "" : `${seconds} s`, ...notes, history: story(row) })
    .filter(([, text]) => text)
    .map(([name, text]) => make("div", "", make("dt", "", name), make("dd", "", text)));
  // A kernel's diagnosis has the same picture in characters.
  const text = picture ? detail?.replace(/^ {2}map {5}.*\n( {10}.*\n)*/m, "") : detail;
  const evidence = text || picture ? make("div", "evidence", picture && figure(picture), text && make("pre", "", text)) : null;
  const command = rerun && make("div", "rerun", make("span", "", "rerun"), make("pre", "", rerun));
  return make("div", "body", evidence, make("dl", "facts", ...facts), command);
}

function test(row) {
  const change = data.change[row], picture = data.more[row]?.picture;
  const under = [data.suites.length > 1 && suiteOf(row), reasonOf(row)].filter(Boolean).join(" · ");
  return folded("test", [
    make("span", `outcome ${outcomeOf(row) ? toneOf(row) : "plain"}`, outcomeOf(row) ?? "absent"),
    make("span", "name", make("code", "", data.ids[row]), under && make("small", "", under)),
    change && make("span", `tag ${CHANGE_TONES[change] ?? "plain"}`, change),
    picture && drawing(picture),
    strip(row),
  ], () => body(row));
}

function group({ title, rows }) {
  const fresh = rows.filter((row) => data.list[row] === "new").length, picture = data.more[rows[0]]?.picture;
  const where = `${outcomeOf(rows[0])} in ${[...new Set(rows.map(suiteOf))].join(", ")}`;
  return folded("group card", [
    make("b", `count ${toneOf(rows[0])}`, number(rows.length)),
    make("span", "name", make("b", "", title), make("small", "", rows.length > 1 ? where : `${where} · ${data.ids[rows[0]]}`)),
    fresh > 0 && make("span", "tag bad", fresh === rows.length ? "new" : `${number(fresh)} new`),
    picture && drawing(picture),
  ], () => {
    const list = make("div", "");
    paged(list, rows, GROUP_PAGE, test);
    list.firstChild.open = true;
    return list;
  });
}

function listOf(row) {
  if (row < data.failures) return data.list[row];
  return outcomeOf(row) === "flaky" ? "flaky" : data.change[row] ?? "";
}

let haystack;
function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean), wanted = show.value, inSuite = suite.selectedIndex - 1;
  if (words.length) haystack ??= data.ids.map((id, row) => `${id} ${suiteOf(row)} ${reasonOf(row)}`.toLowerCase());
  const rows = [...data.ids.keys()].filter((row) =>
    (inSuite < 0 || data.suite[row] === inSuite)
    && (!wanted || outcomeOf(row) === wanted || `list:${listOf(row)}` === wanted)
    && words.every((word) => haystack[row].includes(word)));
  const list = document.getElementById("tests");
  list.replaceChildren(...(rows.length ? [] : [make("p", "empty", data.ids.length ? "No test matches." : "No test ran.")]));
  paged(list, rows, PAGE / 2, test);
  document.getElementById("found").textContent = counted(rows.length, "test");
}

for (const name of data.suites) suite.add(new Option(name));
search.oninput = suite.onchange = show.onchange = filter;
for (const tile of document.querySelectorAll("[data-show]")) {
  tile.onclick = () => {
    [search.value, suite.selectedIndex, show.value] = ["", 0, tile.dataset.show];
    filter();
    document.getElementById("all").scrollIntoView();
  };
  tile.disabled = ![...show.options].some((option) => option.value === tile.dataset.show);
}
function find() {
  document.getElementById("all").scrollIntoView();
  search.focus();
}
document.getElementById("find").onclick = find;
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target === search) return;
  event.preventDefault();
  find();
};
document.getElementById("theme").onclick = () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
if (data.groups.length) {
  const groups = document.getElementById("groups");
  paged(groups, data.groups, GROUPS_PAGE, group);
  groups.firstChild.open = true;
}
filter();

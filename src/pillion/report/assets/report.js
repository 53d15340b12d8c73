// The page: the table of runs, the controls and the sections.

const report = JSON.parse(byId("data").textContent);
const runs = report.runs;
const charts = [];
const named = []; // cards that the filter and the choice of runs apply to

const STATUS = { finished: "good", running: "accent", paused: "warn" };
const TIME = { kept: "kept steps", lost: "lost steps", saving: "saving", other: "outside the loops" };
const MOST_SCORES = 3;
const KINDS = ["loss", "score", "logged", "monitored", "measured"];
const LARGE_FAMILY = 8;

/** Paths without the folders that all of them share. */
function shortNames(paths) {
  const parts = paths.map((path) => path.replace(/\/+$/, "").split("/"));
  while (parts.every((each) => each.length > 1 && each[0] === parts[0][0])) parts.forEach((each) => each.shift());
  return parts.map((each) => each.join("/"));
}

const pill = (status) => el(`span.pill.${STATUS[status] ?? "bad"}`, status);
const tableOf = (header, rows) => el("table", el("tr", header), rows);

function timeBar(times) {
  const total = Object.keys(TIME).reduce((sum, part) => sum + times[part], 0);
  const piece = (part) => styled(el("span"), { flex: times[part] / total, background: `var(--${part})` });
  const bar = el(
    "span.bar",
    Object.keys(TIME)
      .filter((part) => times[part] > 0)
      .map(piece),
  );
  bar.title = Object.entries(TIME)
    .map(([part, label]) => `${label}: ${duration(times[part])}`)
    .join("\n");
  return bar;
}

function auditOf({ audits }) {
  const failed = audits.find((audit) => !audit.exact);
  if (failed) return el("span.bad", `✕ differs at step ${count(failed.step)}`);
  const steps = audits.reduce((sum, audit) => sum + audit.steps, 0);
  return audits.length ? el("span.good", `✓ ${plural(steps, "step")} reproduced exactly`) : el("span.faint", "–");
}

function runsTable() {
  const ranked = runs.flatMap((run) => run.metrics.filter((metric) => metric.best));
  const scores = [
    ...new Map(ranked.map(({ name, best }) => [`${best.mode} ${name}`, { name, mode: best.mode }])),
  ].slice(0, MOST_SCORES);
  const rows = runs.map((run) => {
    const toggle = Object.assign(styled(el("input"), { accentColor: `var(--${run.colour})` }), {
      type: "checkbox",
      checked: true,
    });
    toggle.addEventListener("change", () => {
      run.shown = toggle.checked;
      update();
    });
    const best = ({ name, mode }) =>
      run.curves.get(name)?.best?.mode === mode ? run.curves.get(name).best.value : null;
    return el(
      "tr",
      el("td", Object.assign(el("label", toggle, run.name), { title: `${run.path} (${printable(run.id)})` })),
      el("td", pill(run.status)),
      [count(run.step), ...scores.map(([, score]) => number(best(score))), duration(run.seconds), run.attempts].map(
        (text) => el("td.number", text),
      ),
      el("td", el("span.share", run.goodput == null ? "–" : `${Math.round(run.goodput * 100)}%`), timeBar(run.time)),
      el("td", auditOf(run)),
    );
  });
  const numbers = ["Step", ...scores.map(([label]) => label), "Time", "Attempts"].map((text) => el("th.number", text));
  return tableOf([el("th", "Run"), el("th", "Status"), numbers, el("th", "Goodput"), el("th", "Resume audit")], rows);
}

function addSection(title, note, cards, { open = true, layout = "" } = {}) {
  if (!cards.length) return;
  const section = el(
    "details",
    el("summary", el("h2", title), el("span.faint", note)),
    el(`div.cards${layout}`, cards),
  );
  byId("sections").append(Object.assign(section, { open }));
}

function filtered(name, owners, card) {
  named.push({ name, owners, card });
  return card;
}

function chartCard(chart, owners) {
  charts.push(chart);
  return filtered(chart.name, owners, chart.card);
}

/** What the script logged comes first. Monitors, and large families of metrics, get sections of their own. */
function curveGroups() {
  const metrics = runs.flatMap((run) => run.metrics);
  const kinds = new Map(
    KINDS.flatMap((kind) => metrics.filter((each) => each.kind === kind).map(({ name }) => [name, kind])),
  );
  const family = (name) => name.slice(0, name.indexOf("/") + 1);
  const sizes = new Map();
  for (const name of kinds.keys()) sizes.set(family(name), (sizes.get(family(name)) ?? 0) + 1);
  const groups = new Map([["", []]]);
  for (const [name, kind] of kinds) {
    const crowds = kind === "logged" && sizes.get(family(name)) > LARGE_FAMILY;
    const key = kind === "measured" ? family(name) || "Measured" : crowds || kind === "monitored" ? family(name) : "";
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(name);
  }
  return groups;
}

const curveCard = (name) =>
  chartCard(
    new Curves(name, runs, zoomTo),
    runs.filter((run) => run.curves.has(name)),
  );

function historyCard(run) {
  const longest = Math.max(...run.history.map((each) => each.ended - each.began));
  const attempts = run.history.map((each) =>
    el(
      "tr",
      el("td", each.number),
      el("td", pill(each.status)),
      el("td", `${count(each.first_step)} → ${count(each.last_step)}`),
      el("td.faint", moment(each.began)),
      el("td.number", duration(each.ended - each.began)),
      el(
        "td",
        styled(timeBar(each), { width: `${4 + (150 * (each.ended - each.began)) / (longest || 1)}px`, marginLeft: 0 }),
      ),
    ),
  );
  const events = [
    ...run.audits.map((each) => [each, each.exact ? "good" : "bad", "Audit", each.message]),
    ...run.notices.map((each) => [each, "warn", "Warning", each.message]),
    ...run.rollbacks.map((each) => [each, "undo", "Rollback", `To step ${count(each.to_step)}: ${each.reason}`]),
    ...run.skips.last.map((each) => [each, "warn", "Skip", each.reason]),
    ...run.history
      .filter((each) => each.reason)
      .map((each) => [{ step: each.last_step, time: each.ended }, STATUS[each.status] ?? "bad", "End", each.reason]),
    ...run.checkpoints.map((each) => [
      each,
      "faint",
      "On disk",
      `${each.kind} checkpoint${each.healthy ? "" : ", non-finite"}, ${each.name}`,
    ]),
  ].sort(([one], [other]) => one.step - other.step);
  const rows = events.map(([{ step }, tone, kind, text]) =>
    el("tr", el("td.number", count(step)), el(`td.${tone}`, kind), el("td.prose", text)),
  );
  const legend = Object.entries(TIME).map(([part, label]) =>
    el("span.faint", dot(part), `${label} ${duration(run.time[part])}`),
  );
  const skipped =
    run.skips.count > run.skips.last.length
      ? ` (the last ${run.skips.last.length} of ${count(run.skips.count)} skips)`
      : "";
  const card = el(
    "div.card",
    styled(el("div.head", el("h3", dot(run.colour), run.name), legend), { flexWrap: "wrap" }),
    el(
      "div.split",
      el(
        "div",
        tableOf(
          [["#", "Status", "Steps", "Began"].map((text) => el("th", text)), el("th.number", "Time"), el("th")],
          attempts,
        ),
      ),
      rows.length > 0 && el("div", tableOf([el("th.number", "Step"), el("th", "Event"), el("th", skipped)], rows)),
    ),
  );
  return filtered("", [run], card);
}

function configCard() {
  const settings = [...report.config].sort((one, other) => other.differs - one.differs);
  const rows = settings.map(({ key, differs, values }) =>
    el(
      differs ? "tr.differs" : "tr",
      el("td.setting", key),
      values.map((value) => el("td.setting", value ?? el("span.faint", "not set"))),
    ),
  );
  return el(
    "div.card.scrolls.settings",
    tableOf([el("th", "Key"), runs.map((run) => el("th", dot(run.colour), run.name))], rows),
  );
}

function addSections() {
  const [[, first], ...families] = curveGroups();
  addSection("Metrics", "Drag to zoom, double-click to reset", first.map(curveCard), {
    layout: first.length < 3 ? ".few" : "",
  });
  addSection("History", "Where the time went, and what happened on the way", runs.map(historyCard), {
    layout: ".wide",
  });
  const alongside = (key) =>
    runs
      .flatMap((run) => run[key].map((each) => [run, each]))
      .sort(([, one], [, other]) => one.name.localeCompare(other.name, "en", { numeric: true }));
  const histograms = alongside("histograms").map(([run, each]) =>
    chartCard(new Histograms(run, each, runs, zoomTo), [run]),
  );
  addSection("Histograms", histograms.length, histograms, { open: histograms.length <= 24 });
  const media = alongside("media").map(([run, each]) =>
    filtered(each.name, [run], mediaCard(run, runs.length > 1, each)),
  );
  addSection("Media", media.length, media);
  const differing = report.config.filter((setting) => setting.differs).length;
  const note =
    runs.length > 1
      ? `${count(differing)} of ${plural(report.config.length, "key")} differ${differing === 1 ? "s" : ""}`
      : plural(report.config.length, "key");
  addSection("Config", note, report.config.length ? [configCard()] : [], { layout: ".wide" });
  for (const [family, names] of families)
    addSection(family, names.length, names.map(curveCard), { open: names.length <= 24 });
}

function drawMarkButtons() {
  const present = new Set(runs.flatMap((run) => run.events.map((mark) => mark.kind)));
  if (runs.some((run) => run.metrics.some((metric) => metric.gaps.length))) present.add("gap");
  const buttons = Object.keys(MARKS)
    .filter((kind) => present.has(kind))
    .map((kind) => {
      const icon = Object.assign(el("canvas"), { width: 24, height: 24 });
      drawShape(
        icon.getContext("2d"),
        kind,
        12,
        12,
        2,
        colour(runs.length > 1 && !MARKS[kind].ownColour ? "faint" : MARKS[kind].colour),
      );
      const button = Object.assign(el("button", icon, MARKS[kind].label), { ariaPressed: !view.hiddenMarks.has(kind) });
      button.addEventListener("click", () => {
        if (!view.hiddenMarks.delete(kind)) view.hiddenMarks.add(kind);
        button.ariaPressed = !view.hiddenMarks.has(kind);
        update();
      });
      return button;
    });
  byId("marks").replaceChildren(...buttons);
}

function zoomTo(range) {
  view.zoom = range;
  update();
}

let pending = null;

/** At most once a frame, however many controls or linked charts ask. */
function update() {
  pending ??= requestAnimationFrame(() => {
    pending = null;
    const wanted = byId("filter").value.trim().toLowerCase();
    for (const { name, card, owners } of named) {
      card.hidden = !name.toLowerCase().includes(wanted) || !owners.some((run) => run.shown);
    }
    for (const section of byId("sections").children) {
      section.hidden = [...section.lastChild.children].every((card) => card.hidden);
      section.open ||= Boolean(wanted) && !section.hidden;
    }
    byId("reset").disabled = !view.zoom;
    byId("log").ariaPressed = view.log;
    charts.forEach((chart) => chart.refresh());
  });
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  byId("theme").textContent = dark ? "Light" : "Dark";
  drawMarkButtons();
  update();
}

function listen() {
  const on = (id, type, change) => byId(id).addEventListener(type, (event) => (change(event.target), update()));
  on("filter", "input", () => {});
  on("smoothing", "input", (slider) => (view.smoothing = slider.value / 100));
  on("log", "click", () => (view.log = !view.log));
  on("reset", "click", () => (view.zoom = null));
  on("theme", "click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
  addEventListener("beforeprint", () =>
    charts.filter((chart) => chart.stale && chart.holder.clientWidth).forEach((chart) => chart.draw()),
  );
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", () => setTheme(system.matches));
  setTheme(system.matches);
}

shortNames(runs.map((run) => run.path)).forEach((name, at) => {
  const curves = new Map(runs[at].metrics.map((metric) => [metric.name, metric]));
  Object.assign(runs[at], { name, curves, shown: true, colour: `run-${at % 8}`, events: marksOf(runs[at]) });
});
byId("made").textContent = moment(report.made);
byId("runs").append(runsTable());
addSections();
listen();

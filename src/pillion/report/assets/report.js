// The page: its sections and controls.

const charts = [];
const named = []; // cards that the filter and the choice of runs apply to

const KINDS = ["loss", "score", "logged", "monitored", "measured"];
const LARGE_FAMILY = 8;
const STYLED_COLOURS = 10; // in report.css

/** Paths without the folders that all of them share. */
function shortNames(paths) {
  const parts = paths.map((path) => path.replace(/\/+$/, "").split("/"));
  while (parts.every((each) => each.length > 1 && each[0] === parts[0][0])) parts.forEach((each) => each.shift());
  return parts.map((each) => each.join("/"));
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
  const metrics = [...chosenMetrics(), ...runs.flatMap((run) => run.metrics)];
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
    new Curves(name),
    runs.filter((run) => run.curves.has(name)),
  );

function addSections() {
  const [[, first], ...families] = curveGroups();
  const hint = matchMedia("(pointer: coarse)").matches
    ? "Tap to read, drag across to zoom"
    : "Drag to zoom, double-click to reset, or use the keyboard";
  addSection("Metrics", hint, first.map(curveCard), {
    layout: first.length < 3 ? ".few" : "",
  });
  const histories = runs.map((run) => filtered("", [run], historyCard(run)));
  addSection("History", "Where the time went, and what happened on the way", histories, { layout: ".wide" });
  const alongside = (key) =>
    runs
      .flatMap((run) => run[key].map((each) => [run, each]))
      .sort(([, one], [, other]) => one.name.localeCompare(other.name, "en", { numeric: true }));
  const histograms = alongside("histograms").map(([run, each]) => chartCard(new Histograms(run, each), [run]));
  addSection("Histograms", histograms.length, histograms, { open: histograms.length <= 24 });
  const media = alongside("media").map(([run, each]) => filtered(each.name, [run], mediaCard(run, each)));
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
  const marks = runs.flatMap((run) => [...run.events, ...run.metrics.flatMap(marksOfCurve)]);
  const present = new Set(marks.map((mark) => mark.kind));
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

function whyNothing(filter) {
  if (!runs.some((run) => run.shown)) return "Every run is hidden. Tick one in the table.";
  return `No metric, histogram or media has “${filter}” in its name.`;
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
    const nothing = named.every(({ card }) => card.hidden) && whyNothing(byId("filter").value.trim());
    Object.assign(byId("nothing"), { hidden: !nothing, textContent: printable(nothing || "") });
    hideTooltip();
    byId("reset").disabled = !view.zoom;
    byId("log").ariaPressed = view.log;
    charts.forEach((chart) => chart.refresh());
  });
}

/** Steps of the golden angle never come back to a hue. The canvas turns each into the hex form that charts need. */
function colourFurtherRuns(dark) {
  const context = el("canvas").getContext("2d");
  runs.slice(STYLED_COLOURS).forEach((run, at) => {
    context.fillStyle = `hsl(${140 + 137.508 * at} 60% ${(dark ? 55 : 30) + 11 * (at % 3)}%)`;
    document.documentElement.style.setProperty(`--${run.colour}`, context.fillStyle);
  });
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  byId("theme").textContent = dark ? "Light" : "Dark";
  colourFurtherRuns(dark);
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
  // A tooltip is fixed to the window, and would be left behind by whatever moves its chart.
  const dismiss = () => {
    hideTooltip();
    charts.find((chart) => chart.holder === document.activeElement)?.keys.show();
  };
  for (const type of ["scroll", "resize", "toggle"]) addEventListener(type, dismiss, { capture: true });
  addEventListener("pointerdown", hideTooltip);
  addEventListener("keydown", (event) => event.key === "Escape" && hideTooltip());
  addEventListener("beforeprint", () =>
    charts.filter((chart) => chart.stale && chart.holder.clientWidth).forEach((chart) => chart.draw()),
  );
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", () => setTheme(system.matches));
  setTheme(system.matches);
}

shortNames(runs.map((run) => run.path)).forEach((name, at) => {
  const curves = new Map(runs[at].metrics.map((metric) => [metric.name, metric]));
  Object.assign(runs[at], { name, curves, shown: true, colour: `run-${at}`, events: marksOf(runs[at]) });
});
byId("made").textContent = moment(report.made);
showOverview();
addSections();
listen();

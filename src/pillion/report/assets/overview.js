// The table at the top: one row for each run.

const MOST_SCORES = 6; // until the reader asks for all

function auditOf({ audits }) {
  const failed = audits.find((audit) => !audit.exact && !audit.only_rounding);
  if (failed) return el("span.bad", `✕ differs at step ${count(failed.step)}`);
  if (audits.some((audit) => audit.only_rounding)) return el("span", "≈ differs by rounding only");
  const steps = audits.reduce((sum, audit) => sum + audit.steps, 0);
  return audits.length ? el("span.good", `✓ ${plural(steps, "step")} reproduced exactly`) : el("span.faint", "–");
}

/** How far a run had to go, unless it got there. */
function budgetOf({ status, position }) {
  if (status === "finished" || !position) return null;
  const { steps, epoch, epochs } = position;
  return [
    steps > 0 && el("div.faint", `of ${count(steps)}`),
    epochs > 0 && el("div.faint", `epoch ${count(Math.min(epoch + 1, epochs))} of ${count(epochs)}`),
  ];
}

/** Those that `KeepBest` ranks by. */
const chosenMetrics = () => runs.flatMap((run) => run.chosen.flatMap((name) => run.curves.get(name) ?? []));

/** Each has its header, and a cell for each run. */
function scoreColumns() {
  const ranked = [...chosenMetrics(), ...runs.flatMap((run) => run.metrics)].filter((metric) => metric.best);
  const scores = new Map(ranked.map(({ name, best }) => [`${best.mode} ${name}`, [name, best.mode]]));
  return [...scores].map(([label, [name, mode]]) => {
    const bests = runs.map((run) => run.curves.get(name)?.best).map((best) => (best?.mode === mode ? best : null));
    const digits = digitsFor(bests.map((best) => best?.value));
    const cell = (best) =>
      el("td.number", number(best?.value, digits), best?.step != null && el("div.faint", `step ${count(best.step)}`));
    return { header: el("th.number", label), cells: bests.map(cell) };
  });
}

function runRow(run, scores) {
  const toggle = styled(input({ type: "checkbox", checked: true }), { accentColor: `var(--${run.colour})` });
  toggle.addEventListener("change", () => {
    run.shown = toggle.checked;
    update();
  });
  return el(
    "tr",
    el("td", Object.assign(el("label", toggle, run.name), { title: `${run.path} (${printable(run.id)})` })),
    el("td", pill(run.status)),
    el("td.number", count(run.step), budgetOf(run)),
    scores,
    [duration(run.seconds), run.attempts].map((text) => el("td.number", text)),
    el("td", el("span.share", run.goodput == null ? "–" : `${Math.round(run.goodput * 100)}%`), timeBar(run.time)),
    el("td.audit", auditOf(run)),
  );
}

function showOverview() {
  const columns = scoreColumns();
  const scoresOf = (at) => columns.map((column) => column.cells[at]);
  const header = [
    ["Run", "Status"].map((text) => el("th", text)),
    el("th.number", "Step"),
    columns.map((column) => column.header),
    ["Time", "Attempts"].map((text) => el("th.number", text)),
    ["Goodput", "Resume audit"].map((text) => el("th", text)),
  ];
  const rows = runs.map((run, at) => runRow(run, scoresOf(at)));
  byId("runs").append(el("div.scrolls", tableOf(header, rows)));

  const further = columns.slice(MOST_SCORES).flatMap(({ header, cells }) => [header, ...cells]);
  if (!further.length) return;
  const button = el("button");
  const showAll = (all) => {
    for (const cell of further) cell.hidden = !all;
    button.textContent = all ? "Show fewer scores" : `Show all ${count(columns.length)} scores`;
  };
  button.addEventListener("click", () => showAll(further[0].hidden));
  showAll(false);
  byId("runs").append(button);
}

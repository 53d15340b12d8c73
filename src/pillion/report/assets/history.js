// A run's attempts, where their time went, and what happened on the way.

const TIME = { kept: "kept steps", lost: "lost steps", saving: "saving", other: "outside the loops" };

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

const skipText = ({ step, last, count: times, reason }) =>
  times > 1 ? `${plural(times, "skip")} ${stepsText(step, last)}: ${reason}` : reason;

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
  const auditTone = (audit) => (audit.exact ? "good" : audit.only_rounding ? "faint" : "bad");
  const events = [
    ...run.audits.map((each) => [each, auditTone(each), "Audit", each.message]),
    ...run.notices.map((each) => [each, "warn", "Warning", each.message]),
    ...run.rollbacks.map((each) => [each, "undo", "Rollback", `To step ${count(each.to_step)}: ${each.reason}`]),
    ...run.skips.map((each) => [each, "warn", "Skip", skipText(each)]),
    ...run.history
      .filter((each) => each.reason)
      .map((each) => [{ step: each.last_step, time: each.ended }, toneOf(each.status), "End", each.reason]),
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
  return el(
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
      rows.length > 0 && el("div", tableOf([el("th.number", "Step"), el("th", "Event"), el("th")], rows)),
    ),
  );
}

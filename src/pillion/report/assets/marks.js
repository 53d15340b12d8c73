// What happened to a run on the way, as the charts show it.

// Shapes are SVG paths around their centre. A mark above the chart has a line down through it. Among several runs, a
// mark takes the colour of its run, unless it has `ownColour`. A tooltip lists the kinds in this order.
const MARKS = {
  gap: { label: "NaN or inf", colour: "bad", place: "top", ownColour: true, shape: "M0-4l4 4l-4 4l-4-4z" },
  kill: { label: "Kill", colour: "bad", place: "above", stroked: true, shape: "M-3.5-3.5l7 7m0-7l-7 7" },
  resume: { label: "Resume", colour: "good", place: "above", shape: "M-3-4l7 4l-7 4z" },
  rollback: { label: "Rollback", colour: "undo", place: "above", shape: "M3-4l-7 4l7 4z" },
  best: {
    label: "Best",
    colour: "text",
    place: "curve",
    shape: "M0-6.5l1.7 4.2l4.5.3l-3.4 2.9l1 4.4l-3.8-2.4l-3.8 2.4l1-4.4l-3.4-2.9l4.5-.3z",
  },
  skip: { label: "Skip", colour: "warn", place: "floor", shape: "M0-3.5l3.5 6.5h-7z" },
  checkpoint: { label: "Checkpoint", colour: "faint", place: "floor", ownColour: true, stroked: true, shape: "M0 0v4" },
};
const MOST_OF_A_KIND = 3; // in a tooltip

const stepsText = (first, last) =>
  last > first ? `in steps ${count(first)} to ${count(last)}` : `at step ${count(first)}`;

/** A mark covers the steps up to `last`, if it has one. `from` is the other end of its band. */
function marksOf(run) {
  const marks = run.saves.map((step) => ({ kind: "checkpoint", step }));
  for (const { step, last, count: times, reason } of run.skips) {
    marks.push({ kind: "skip", step, last, text: times > 1 ? plural(times, "skip") : null, reason });
  }
  run.history.forEach(({ number, status, reason, first_step, last_step }, index) => {
    if (["killed", "failed", "diverged"].includes(status)) {
      const from = run.history[index + 1]?.first_step;
      marks.push({ kind: "kill", step: last_step, from, text: `Attempt ${number} ${status}`, reason });
    }
    if (index && last_step > first_step) marks.push({ kind: "resume", step: first_step });
  });
  for (const { step, to_step, reason } of run.rollbacks) {
    marks.push({ kind: "rollback", step, from: to_step, text: `Rollback to step ${count(to_step)}`, reason });
  }
  return marks;
}

function marksOfCurve({ gaps, best }) {
  const marks = gaps.map(([step, last, times, value]) => {
    const text = times > 1 ? `${count(times)} non-finite values` : value.replace("nan", "NaN");
    return { kind: "gap", step, last, from: last, text };
  });
  if (Number.isFinite(best?.value)) {
    marks.push({ kind: "best", step: best.step, value: best.value, text: `Best, ${number(best.value, 6)},` });
  }
  return marks;
}

/** The nearest few of each kind, so that a frequent kind cannot push out a rare one. */
function describeMarks(marks, step, reach) {
  const distance = (mark) => Math.max(mark.step - step, step - (mark.last ?? mark.step), 0);
  const near = marks.filter((mark) => distance(mark) <= reach).sort((one, other) => distance(one) - distance(other));
  return Object.entries(MARKS).flatMap(([kind, { label, colour }]) => {
    const alike = near.filter((mark) => mark.kind === kind);
    const shown = alike.slice(0, kind === "checkpoint" ? 1 : MOST_OF_A_KIND);
    return shown.map(({ text, step, last, reason, run }, at) =>
      el(
        `div.${colour}`,
        `${text ?? label} ${stepsText(step, last)}`,
        reason && `: ${reason.length > 200 ? `${reason.slice(0, 200)}…` : reason}`,
        whose(run),
        at === shown.length - 1 && alike.length > shown.length && ` (and ${count(alike.length - shown.length)} more)`,
      ),
    );
  });
}

const whose = (run) => runs.length > 1 && el("span.faint", ` · ${run.name}`);

function drawShape(context, kind, x, y, scale, paint) {
  const shape = new Path2D(MARKS[kind].shape);
  context.save();
  context.translate(x, y);
  context.scale(scale, scale);
  Object.assign(context, { fillStyle: paint, strokeStyle: paint, lineWidth: 1.7, lineCap: "round" });
  context.setLineDash([]);
  if (MARKS[kind].place === "curve") {
    Object.assign(context, { strokeStyle: colour("card"), lineWidth: 1.5 }); // a rim, to stand out from the line
    context.stroke(shape);
  }
  if (MARKS[kind].stroked) context.stroke(shape);
  else context.fill(shape);
  context.restore();
}

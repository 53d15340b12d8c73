// What happened to a run on the way, as the charts show it.

// Shapes are SVG paths around their centre. A mark with a line crosses the chart; the others stand on its floor.
// Among several runs, a mark takes the colour of its run, unless it has `ownColour`.
const MARKS = {
  kill: { label: "Kill", colour: "bad", line: true, shape: "M-3.5-3.5l7 7m0-7l-7 7" },
  resume: { label: "Resume", colour: "good", line: true, filled: true, shape: "M-3-4l7 4l-7 4z" },
  rollback: { label: "Rollback", colour: "undo", line: true, filled: true, shape: "M3-4l-7 4l7 4z" },
  skip: { label: "Skip", colour: "warn", filled: true, shape: "M0-3.5l3.5 6.5h-7z" },
  checkpoint: { label: "Checkpoint", colour: "faint", ownColour: true, shape: "M0 0v4" },
  gap: { label: "NaN or inf", colour: "bad", ownColour: true, filled: true, shape: "M0-4l4 4l-4 4l-4-4z" },
};

/** `from` is the other end of the steps that a kill or a rollback cost. */
function marksOf(run) {
  const marks = Object.entries(run.marks).flatMap(([kind, steps]) => steps.map((step) => ({ kind, step })));
  run.history.forEach((attempt, index) => {
    const next = run.history[index + 1];
    if (["killed", "failed", "diverged"].includes(attempt.status)) {
      const text = `Attempt ${attempt.number} ${attempt.status}`;
      marks.push({ kind: "kill", step: attempt.last_step, from: next?.first_step, text });
    }
    if (index && attempt.last_step > attempt.first_step) marks.push({ kind: "resume", step: attempt.first_step });
  });
  for (const { step, to_step } of run.rollbacks) {
    marks.push({ kind: "rollback", step, from: to_step, text: `Rollback to step ${count(to_step)}` });
  }
  return marks;
}

function drawShape(context, kind, x, y, scale, paint) {
  const shape = new Path2D(MARKS[kind].shape);
  context.save();
  context.translate(x, y);
  context.scale(scale, scale);
  Object.assign(context, { fillStyle: paint, strokeStyle: paint, lineWidth: 1.7, lineCap: "round" });
  context.setLineDash([]);
  if (MARKS[kind].filled) context.fill(shape);
  else context.stroke(shape);
  context.restore();
}

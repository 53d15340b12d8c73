// The runs, and the reader's choices that apply to all charts.

const report = JSON.parse(byId("data").textContent);
const runs = report.runs;
const view = { zoom: null, log: false, smoothing: byId("smoothing").value / 100, hiddenMarks: new Set() };

const wholeRange = () => [0, Math.max(1, ...runs.filter((run) => run.shown).map((run) => run.extent))];
const stepRange = () => view.zoom ?? wholeRange();

/** Shifted where it would leave the runs. Null, or a range that covers them, zooms out. */
function zoomTo(range) {
  const [, end] = wholeRange();
  const width = range ? Math.max(Math.ceil(range[1]) - Math.floor(range[0]), 2) : end;
  const first = range && clamp(Math.floor(range[0]), 0, end - width);
  view.zoom = width < end ? [first, first + width] : null;
  update();
}

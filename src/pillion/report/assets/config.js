// The configs side by side, with the keys that differ or have changed first.

function configCard() {
  const change = ({ step, value }) => el("div", value, el("span.faint", ` from step ${count(step)}`));
  const rows = [...report.config]
    .sort((one, other) => other.differs - one.differs)
    .map(({ key, of, differs, values, later }) => {
      const absent = () => el("span.faint", of === "config" ? "not set" : "unchanged");
      const cell = (value, at) => el("td.setting", el("div", value ?? absent()), later[at].map(change));
      const cells = differs ? values.map(cell) : [Object.assign(cell(values[0], 0), { colSpan: runs.length })];
      if (differs) cells.forEach((each, at) => (each.dataset.run = printable(runs[at].name))); // a phone has no header
      return el(differs ? "tr.differs" : "tr", el("td.setting.key", key), cells);
    });
  const header = [el("th.key", "Key"), runs.map((run) => el("th", dot(run.colour), run.name))];
  return el("div.card.settings", el("div.scrolls", tableOf(header, rows)));
}

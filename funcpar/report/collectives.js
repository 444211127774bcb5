// Builds the table of collectives. One row stands for the same cause in every repeated block.
{
  const rows = plan.rows.map(([modules, tensors, time, wait], number) => (
    { number, modules, tensors, time, wait, count: 0, bucketed: false }));
  for (const transfer of transfers) {
    for (const cause of transfer.causes) {
      const row = rows[cause.row];
      row.transfer = transfer;
      row.cause = cause;
      row.count += turnsOf(transfer);
      row.bucketed ||= transfer.causes.length > 1;
    }
  }
  const longest = rows.reduce((most, row) => Math.max(most, row.time), 0);
  let chosen = null;

  function build(row) {
    const { transfer, cause } = row;
    const element = make("div.row",
      make("div", swatch(transfer.kind), make("b", transfer.kind), make("p.note", `over ${transfer.axes}`),
        make("p.note", `${transfer.phase}, ${row.count} \u00d7 ${showBytes(cause.bytes)}${row.bucketed ? ", in buckets" : ""}`)),
      make("div", code(row.tensors), " ", make("span.note", cause.shape),
        make("p.note", `${cause.source} \u2192 ${cause.target}`)),
      make("div", showSite(cause.site, row.modules), make("p.note", cause.reason)),
      make("div", make("b", showTime(row.time)), meter([transfer.kind, row.time / longest]),
        make("p.note", `${showTime(row.wait)} waited for`)));
    element.tabIndex = 0;
    element.classList.toggle("chosen", row === chosen);
    element.onclick = () => {
      if (String(getSelection())) return; // the click was to select text
      document.querySelector(".row.chosen")?.classList.remove("chosen");
      chosen = chosen === row ? null : row;
      element.classList.toggle("chosen", row === chosen);
      timeline.mark(chosen && chosen.number);
    };
    element.onkeydown = (event) => {
      if (event.key === "Enter") element.onclick();
    };
    return element;
  }

  /** Lists the rows that match the filter, in the chosen order. */
  function list() {
    const words = byId("filter").value.toLowerCase().split(/\s+/), order = byId("order").value;
    const found = rows.filter(({ modules, tensors, transfer, cause: { site, reason } }) => {
      const parts = [modules, tensors, transfer.kind, transfer.axes, transfer.phase, reason, site.type, site.text];
      const text = `${parts.join(" ")} ${site.file}:${site.line}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
    if (order !== "program") found.sort((a, b) => b[order] - a[order]);
    const head = make("div.row.head", ["Collective", "Tensor", "Caused by", "Time"].map((text) => make("div", text)));
    const none = make("p.note", rows.length ? "No collective matches." : "This plan needs no collective.");
    byId("rows").replaceChildren(found.length ? head : none);
    paged(byId("rows"), found, build, 5);
  }
  byId("filter").oninput = byId("order").onchange = list;
  byId("row-controls").hidden = !rows.length;
  list();
}

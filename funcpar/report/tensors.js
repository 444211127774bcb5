// Draws the mesh, and a picture of each tensor. A piece has the same colour as the devices that hold it.
{
  const grid = plan.axes.map(([, size]) => size);
  const devices = product(grid);
  const coordinate = (rank, axis) => Math.floor(rank / product(grid.slice(axis + 1))) % grid[axis];
  const painters = [];
  let chosen = null;

  const PALETTE = ["#5b8fe8", "#f0a04b", "#45b598", "#d877b2", "#9a84e0", "#c5bd4a", "#58bcdb", "#e2766b"];
  /** Returns a piece's colour. On a small mesh each device has a colour, and a piece has its first holder's. */
  function colourOf(piece, pieces, pieceByRank) {
    if (pieces === 1) return theme("update");
    if (devices <= PALETTE.length) return PALETTE[pieceByRank.indexOf(piece)];
    if (pieces <= PALETTE.length) return PALETTE[piece];
    // Hues follow the pieces' order, and neighbours differ in lightness.
    return `hsl(${215 + (320 * piece) / pieces} 60% ${piece % 2 ? 68 : 56}%)`;
  }

  /** Places the devices in a picture: the last axis across, the one before it down, and the others as panels. */
  function layOutDevices(width, largest) {
    const sizes = grid.filter((size) => size > 1);
    // A single axis wraps into rows, whose length is a power of two.
    const wrapped = Math.min(devices, 2 ** Math.ceil(Math.log2(devices) / 2 + 0.5));
    const columns = sizes.length > 1 ? sizes.at(-1) : wrapped;
    const height = sizes.length > 1 ? sizes.at(-2) : Math.ceil(devices / columns);
    const panels = Math.ceil(devices / (columns * height));
    const across = clamp(Math.round(Math.sqrt((panels * height) / columns)), 1, panels);
    // In cells, with half of one between panels.
    const wide = across * (columns + 0.5) - 0.5;
    const tall = Math.ceil(panels / across) * (height + 0.5) - 0.5;
    const cell = Math.min(largest, width / wide, (1.5 * width) / tall);
    const places = range(devices).map((rank) => {
      const panel = Math.floor(rank / (columns * height));
      const x = (panel % across) * (columns + 0.5) + (rank % columns);
      const y = Math.floor(panel / across) * (height + 0.5) + (Math.floor(rank / columns) % height);
      return [x * cell, y * cell];
    });
    const at = (x, y) => places.findIndex(([a, b]) => a <= x && x < a + cell && b <= y && y < b + cell);
    return { cell, places, at, width: Math.ceil(wide * cell), height: Math.ceil(tall * cell) };
  }

  /** Returns a canvas that `draw` paints, now and whenever the theme or the chosen device changes. */
  function picture(width, height, draw) {
    const canvas = make("canvas");
    canvas.style.width = `${width}px`;
    const paint = () => draw(blank(canvas, width, height));
    painters.push(paint);
    paint();
    return canvas;
  }

  const showDevice = (rank) =>
    `device ${rank} (${plan.axes.map(([name], axis) => `${name}=${coordinate(rank, axis)}`).join(", ")})`;

  /** Returns a picture of the devices. Before each painting, `fill()` gives a rank's colour and opacity. */
  function meshPicture(deviceMap, fill) {
    const { cell, places } = deviceMap;
    const side = cell - (cell > 20 ? 4 : cell > 4 ? 1 : 0);
    const canvas = picture(deviceMap.width, deviceMap.height, (context) => {
      context.font = `${cell > 30 ? 13 : 9}px ${theme("sans")}`;
      context.textAlign = "center";
      context.textBaseline = "middle";
      const colourAt = fill(), ink = theme("ink"), card = theme("card");
      places.forEach(([x, y], rank) => {
        [context.fillStyle, context.globalAlpha] = colourAt(rank);
        context.beginPath();
        context.roundRect(x, y, side, side, side / 6);
        context.fill();
        context.globalAlpha = 1;
        const isBright = devices <= PALETTE.length && (chosen === null || chosen === rank);
        if (isBright) context.fillStyle = "#0c1220";
        else context.fillStyle = rank === chosen ? card : ink;
        if (cell > 20) context.fillText(rank, x + side / 2, y + side / 2 + 1);
      });
    });
    explain(canvas, (x, y) => deviceMap.at(x, y) >= 0 && showDevice(deviceMap.at(x, y)));
    canvas.onclick = (event) => choose(deviceMap.at(event.offsetX, event.offsetY));
    return canvas;
  }

  /** Shows one device's share, or everyone's if it was chosen already or `rank` is negative. */
  function choose(rank) {
    chosen = rank < 0 || rank === chosen ? null : rank;
    byId("mesh-note").textContent = chosen === null
      ? "Each piece has the colour of the devices that hold it. Click a device to see its share."
      : `Showing ${showDevice(chosen)}. Click it again to see all.`;
    painters.forEach((paint) => paint());
  }

  const piecesOf = (dim) => product(dim.splits.map(([axis]) => grid[axis]));
  const pieceOf = (dim, rank) => dim.splits.reduce((n, [axis]) => n * grid[axis] + coordinate(rank, axis), 0);

  /** Returns how much of a dimension a device holds; `torch.chunk` leaves the last pieces short or empty. */
  function lengthOn(dim, rank) {
    return dim.splits.reduce((length, [axis, outer, inner]) => {
      const n = length / (outer * inner), step = Math.ceil(n / grid[axis]);
      return clamp(n - step * coordinate(rank, axis), 0, step) * outer * inner;
    }, dim.size);
  }

  /** Returns the stretches of a dimension that lie in one piece, each placed on a side of so many pixels. */
  function stretches(dim, pixels) {
    const scale = pixels / sum(dim.runs.map(([length]) => length));
    let first = 0;
    return dim.runs.map(([length, piece]) => {
      first += length;
      return { first: first - length, last: first - 1, piece, at: (first - length) * scale, size: length * scale };
    });
  }

  /** Returns a stretch's start and size in whole pixels, since thin stripes would otherwise fade away. */
  function snapped({ at, size }, mustShow) {
    const ratio = window.devicePixelRatio || 1;
    const seam = size > 5 ? 1 : 0;
    const [start, end] = [at, at + size - seam].map((place) => Math.round(place * ratio) / ratio);
    return mustShow && end === start ? [Math.max(0, start - 1), 1] : [start, end - start];
  }

  const small = layOutDevices(devices > 16 ? 52 : 40, 11);
  const POINT = { size: 1, splits: [], runs: [[1, 0]] };

  /** Returns a tensor's card: its name, a picture of its pieces, its layout and a map of their holders. */
  function card(tensor) {
    const { dims } = tensor;
    // Two dimensions are drawn: the split ones before the others, and long ones before short.
    const worth = (dim) => (dim.splits.length ? 2 ** 53 : 0) + dim.size;
    const best = [...dims].sort((a, b) => worth(b) - worth(a)).slice(0, 2);
    const [down, across] = [POINT, POINT, ...dims.filter((dim) => best.includes(dim))].slice(-2);
    const others = dims.filter((dim) => dim.splits.length && !best.includes(dim));
    const pieces = product(dims.map(piecesOf));
    const numbered = (pieceIn) => dims.reduce((n, dim) => n * piecesOf(dim) + pieceIn(dim), 0);
    const pieceByRank = range(devices).map((rank) => numbered((dim) => pieceOf(dim, rank)));

    const aspect = clamp(Math.sqrt(across.size / down.size) || 1, 0.5, 2.2);
    const [width, height] = dims.length > 1
      ? [Math.round(Math.min(96, 64 * aspect)), Math.round(Math.min(64, 96 / aspect))]
      : [dims.length ? 96 : 16, 16];
    const cells = !tensor.bytes ? [] : stretches(down, height).flatMap((row) =>
      stretches(across, width).map((column) => {
        const slice = (dim) => (chosen === null ? 0 : pieceOf(dim, chosen));
        const piece = () => numbered((dim) => (dim === down ? row.piece : dim === across ? column.piece : slice(dim)));
        return { row, column, piece };
      }));

    const whole = picture(width, height, (context) => {
      for (const { row, column, piece } of cells) {
        context.fillStyle = colourOf(piece(), pieces, pieceByRank);
        context.globalAlpha = chosen === null || pieceByRank[chosen] === piece() ? 1 : 0.18;
        const [[x, wide], [y, tall]] = [column, row].map((stretch) => snapped(stretch, pieceByRank[chosen] === piece()));
        context.fillRect(x, y, wide, tall);
      }
    });
    whole.className = "tensor";
    explain(whole, (x, y) => {
      const cell = cells.find(({ row, column }) => x < column.at + column.size && y < row.at + row.size);
      if (!cell) return null;
      const span = (dim, { first, last }) => (dim === POINT || !dim.splits.length ? ":" : `${first}:${last + 1}`);
      const index = dims.map((dim) => {
        if (dim === down) return span(dim, cell.row);
        if (dim === across) return span(dim, cell.column);
        return dim.splits.length ? "\u2026" : ":";
      });
      const holders = range(devices).filter((rank) => pieceByRank[rank] === cell.piece());
      const listed = holders.slice(0, 8).join(", ") + (holders.length > 8 ? ` and ${holders.length - 8} more` : "");
      const where = pieces === 1 ? "every device" : `device${holders.length > 1 ? "s" : ""} ${listed}`;
      return make("div", make("code", `[${index.join(", ")}]`), ` is on ${where}`);
    });

    const colours = [];
    const holders = meshPicture(small, () => {
      colours.length = 0;
      return (rank) => {
        const empty = dims.some((dim) => !lengthOn(dim, rank));
        const piece = pieceByRank[rank];
        colours[piece] ??= colourOf(piece, pieces, pieceByRank);
        const colour = empty ? theme("line") : colours[piece];
        return [colour, chosen === null || chosen === rank ? 1 : 0.18];
      };
    });

    const share = make("p.note");
    const describeShare = () => {
      const [mine, least] = [chosen ?? 0, devices - 1].map((rank) => dims.map((dim) => lengthOn(dim, rank)));
      const bytes = showBytes(tensor.bytes && (tensor.bytes / product(dims.map((dim) => dim.size))) * product(mine));
      const uneven = product(mine) !== product(least);
      if (chosen !== null) share.textContent = `[${mine.join(", ")}] on device ${chosen}, ${bytes}`;
      else if (uneven) share.textContent = `up to ${bytes}; uneven, from [${mine.join(", ")}] to [${least.join(", ")}]`;
      else share.textContent = `${bytes} per device`;
    };
    painters.push(describeShare);
    describeShare();

    const remarks = [down, across].flatMap((dim) => {
      const shown = sum(dim.runs.map(([length]) => length));
      return shown < dim.size ? [`drawn: the first ${shown} of dimension ${dims.indexOf(dim)}`] : [];
    });
    if (others.length) remarks.push(`drawn: one piece of dimension ${others.map((dim) => dims.indexOf(dim)).join(", ")}`);
    const name = tensor.name.replace(/^\["(.*)"\]$/s, "$1");
    const title = make("h3", code(name), tensor.count > 1 && make("span.note", ` \u00d7${tensor.count}`));
    const text = make("div",
      make("p.note", tensor.shape), make("p", make("code.spec", tensor.spec)), share,
      remarks.map((remark) => make("p.note", remark)));
    return make("div.card", title, whole, text, holders);
  }

  /** Returns a group of cards that can be opened and closed. Its pictures are drawn when it first opens. */
  function group(summary, tensors, open) {
    const details = make("details", make("summary", summary));
    const fill = () => details.append(paged(make("div.cards"), tensors, card, 60));
    details.open = open;
    if (open) fill();
    else details.addEventListener("toggle", fill, { once: true });
    return details;
  }

  for (const [title, trees] of [["arguments", plan.arguments], ["results", plan.results]]) {
    for (const tree of trees.filter((each) => !each.like)) {
      const sameLayout = [...plan.arguments, ...plan.results].filter((each) => each.like && each.like === tree.root);
      const roots = sameLayout.slice(0, 6).map((each) => each.root).join(", ") + (sameLayout.length > 6 ? ", \u2026" : "");
      const note = ` ${counted(tree.count, "tensor")}${sameLayout.length ? `; the same for ${roots}` : ""}`;
      const name = tree.root ? code(tree.root) : `${trees.length > 1 ? "other " : ""}${title}`;
      const open = tree === plan.arguments[0] || (!tree.root && title === "arguments");
      byId("tensors").append(group([make("b", name), make("span.note", note)], tree.tensors, open));
    }
  }

  const mesh = meshPicture(layOutDevices(190, 48), () => {
    const [accent, line] = [theme("accent"), theme("line")];
    if (devices > PALETTE.length) return (rank) => [rank === chosen ? accent : line, 1];
    return (rank) => [PALETTE[rank], chosen === null || rank === chosen ? 1 : 0.25];
  });
  mesh.tabIndex = 0;
  mesh.setAttribute("aria-label", "The devices. Choose one with the arrow keys.");
  mesh.onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: devices - 1 }[event.key];
    if (step) choose(chosen === null ? 0 : (chosen + step) % devices);
  };
  byId("mesh").append(mesh);
  const long = range(grid.length).filter((axis) => grid[axis] > 1);
  function direction(axis) {
    if (long.length < 2) return "";
    if (axis === long.at(-1)) return "across, ";
    return axis === long.at(-2) ? "down, " : "panels, ";
  }
  plan.axes.forEach(([name, size, isWithinNode], axis) => {
    const link = size > 1 && make("span.note", ` ${direction(axis)}${isWithinNode ? "within a node" : "between nodes"}`);
    byId("axes").append(make("li", make("b", code(`${name}=${size}`)), link));
  });
  choose(-1);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => painters.forEach((paint) => paint()));
}

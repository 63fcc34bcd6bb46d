// The first of 1, 2, 5, 10 and so on that leaves enough pixels between two ticks.
function tickStep(pixelsEach, least) {
  for (let unit = 1; ; unit *= 10) for (const step of [unit, 2 * unit, 5 * unit]) if (step * pixelsEach >= least) return step;
}

function draw(component) {
  const { shape, channels, dead, selected, rings, peaks, pool, wrapped, legend, tileSize } = component.data;
  const { axisTitles, rowTexts, headSize, rowsRise } = component.data;
  const [count, rows, columns, depth = 1] = shape;
  const values = floatsOf(component.data.values);
  const span = (at, size) => (size > 1 ? `${at * size}–${(at + 1) * size - 1}` : at);
  const drawnRow = (row) => (rowsRise ? rows - 1 - row : row);

  function describe(tile, row, column) {
    const at = (tile * rows + row) * columns + column;
    if (wrapped && at >= wrapped) return null;
    const place = wrapped || rows === 1 ? [span(wrapped ? at : column, pool[1])] : [span(row, pool[0]), span(column, pool[1])];
    const value = Array.from(values.subarray(at * depth, (at + 1) * depth), format).join(", ");
    const name = channels.length ? `channel ${channels[tile]}${dead.includes(channels[tile]) ? " (dead)" : ""}  ` : "";
    const head = headSize ? `  head ${Math.floor((column * pool[1]) / headSize)}` : "";
    return { text: `${name}${rows * columns > 1 ? `[${place.join(", ")}]` : ""} ${rowTexts[row] ?? ""}${head}\n${value}`.trim(), value: channels[tile] };
  }

  function drawAxes(context, left, top, cellX, cellY) {
    const bottom = top + rows * cellY;
    Object.assign(context, { fillStyle: context.ink, strokeStyle: context.ink, lineWidth: 1, textAlign: "right" });
    const down = rowTexts.length ? Math.ceil(12 / cellY) : tickStep(cellY / pool[0], 22);
    for (let at = 0; rows > 1 && at < rows * pool[0]; at += down)
      context.fillText(rowTexts[at] ?? (wrapped ? at * columns * pool[1] : at), left - 5, top + (drawnRow(Math.floor(at / pool[0])) + 0.5) * cellY);
    context.textAlign = "center";
    const across = headSize ? headSize * Math.ceil((46 * pool[1]) / (cellX * headSize)) : tickStep(cellX / pool[1], 44);
    for (let at = 0; at < columns * pool[1]; at += across) {
      const x = left + ((at + (headSize || 1) / 2) / pool[1]) * cellX;
      context.fillText(headSize ? `head ${at / headSize}` : at, x, bottom + 12);
      if (!headSize) context.fillRect(x - 0.5, bottom, 1, 4);
    }
    for (let at = headSize; headSize && at < columns * pool[1]; at += headSize) context.fillRect(left + (at / pool[1]) * cellX - 0.5, top, 1, rows * cellY + 5);
    context.fillText(wrapped ? "" : axisTitles[1], left + (columns * cellX) / 2, bottom + 28);
    context.save();
    context.rotate(-Math.PI / 2);
    context.fillText(wrapped || rowTexts.length ? "" : axisTitles[0], -(top + bottom) / 2, 7);
    context.restore();
    context.textAlign = "left";
  }

  withImage(component, (image) =>
    canvasFigure(component, (width, context) => {
      const dots = rows * columns === 1 && count > 96, hasAxes = count === 1 && rows * columns > 1 && !(tileSize && tileSize < 100);
      const side = tileSize || (count <= 8 ? 176 : count <= 32 ? 108 : rows * columns <= 64 ? 56 : 84);
      const crisp = (size) => (size >= 3 ? Math.floor(size) : size);
      const widest = Math.max(...(rowTexts.length ? rowTexts : [`${rows * pool[0] * (wrapped ? columns : 1)}    `]).map((text) => context.measureText(text).width));
      const left = hasAxes ? Math.ceil(widest) + 10 : 2;
      let cellX, cellY;
      if (count === 1) {
        cellX = crisp(Math.min((width - left - 12) / columns, 56));
        cellY = crisp(Math.min(Math.max(tileSize || 520, rows) / rows, 56));
        if (axisTitles[0] === "token" || rowsRise) cellY = Math.min(rowTexts.length && hasAxes ? Math.max(cellY, 13) : cellY, rowsRise ? 4 : 18);
        else [cellX, cellY] = [Math.min(cellX, cellY * (rows > 8 * columns ? 64 : 1)), Math.min(cellY, cellX * (columns > 8 * rows ? 24 : 1))];
        if (tileSize && !hasAxes) cellY = Math.min(cellY, tileSize / rows);
      } else {
        const [tall, wide] = pool.map((size) => size / Math.min(...pool)), isPicture = Math.max(tall, wide) <= 2;
        const longest = isPicture ? Math.max(rows * tall, columns * wide) : Math.max(rows, columns);
        const cell = dots ? 14 : Math.max(crisp(Math.min(side / longest, rows * columns === 1 ? 34 : 40)), 1);
        [cellY, cellX] = isPicture ? [cell * tall, cell * wide] : [cell, cell];
      }
      const tileWidth = columns * cellX, tileHeight = rows * cellY, labelled = channels.length && !dots && !hasAxes;
      const stepX = dots ? 15 : Math.max(tileWidth, labelled ? 28 : 0) + 6, stepY = tileHeight + (dots ? 1 : hasAxes ? 38 : labelled ? 22 : 4);
      const across = Math.max(Math.floor((width + 2) / stepX), 1);
      const top = legend.stops || legend.special.length ? LEGEND_HEIGHT : 3;
      const corner = (tile) => [left + (tile % across) * stepX, top + Math.floor(tile / across) * stepY];
      const centre = (tile, row, column) => [corner(tile)[0] + (column + 0.5) * cellX, corner(tile)[1] + (drawnRow(row) + 0.5) * cellY];
      return {
        height: top + Math.ceil(count / across) * stepY,
        draw() {
          drawLegend(context, legend, 2);
          for (let tile = 0; tile < count; tile++) {
            const [x, y] = corner(tile), isDead = dead.includes(channels[tile]), isSelected = channels[tile] === selected;
            context.save();
            if (rowsRise) context.transform(1, 0, 0, -1, 0, 2 * y + tileHeight);
            context.drawImage(image, 0, tile * rows, columns, rows, x, y, tileWidth, tileHeight);
            context.restore();
            context.strokeStyle = isSelected ? "#2f86c1" : isDead ? "#d55e00" : context.faint;
            context.lineWidth = isSelected || isDead ? 2 : 1;
            context.strokeRect(x - 0.5, y - 0.5, tileWidth + 1, tileHeight + 1);
            if (!labelled) continue;
            context.fillStyle = isDead ? "#d55e00" : context.ink;
            context.fillText(channels[tile] + (isDead && stepX > 44 ? " dead" : ""), x, y + tileHeight + 10);
          }
          const unused = wrapped ? rows * columns - wrapped : 0;
          context.clearRect(left + (columns - unused) * cellX, top + tileHeight - cellY, unused * cellX, cellY);
          if (hasAxes) drawAxes(context, left, top, cellX, cellY);
          for (const place of rings) ring(context, ...centre(...place), 9, "#f0f");
          for (const [tile, row, column] of peaks) ring(context, ...centre(tile, row, column), 6, "#000");
          const taken = [];
          for (const [tile, row, column, text] of peaks) {
            const [x, y] = centre(tile, row, column), size = context.measureText(text).width, start = Math.min(x + 9, width - size - 4);
            if (taken.some(([a, b, c]) => start < b && start + size > a && Math.abs(c - y) < 14)) continue;
            taken.push([start - 12, start + size + 4, y]);
            Object.assign(context, { fillStyle: "#000" }).fillRect(start - 2, y - 7, size + 4, 14);
            Object.assign(context, { fillStyle: "#fff" }).fillText(text, start, y);
          }
        },
        at(x, y) {
          const tile = Math.floor((y - top) / stepY) * across + Math.floor((x - left) / stepX);
          if (y < top || x < left || x - left >= across * stepX || tile >= count) return null;
          const [start, above] = corner(tile), column = Math.floor((x - start) / cellX), row = Math.floor((y - above) / cellY);
          return column < columns && row < rows ? describe(tile, drawnRow(row), column) : null;
        },
      };
    }),
  );
}

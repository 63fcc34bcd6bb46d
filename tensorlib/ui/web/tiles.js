function draw(component) {
  const { shape, channels, dead, selected, rings, pool, wrapped, legend, tileSize } = component.data;
  const [count, rows, columns, depth = 1] = shape;
  const values = floatsOf(component.data.values);
  const span = (at, size) => (size > 1 ? `${at * size}–${(at + 1) * size - 1}` : at);

  function describe(tile, row, column) {
    const at = (tile * rows + row) * columns + column;
    if (wrapped && at >= wrapped) return null;
    const place = wrapped || rows === 1 ? [span(wrapped ? at : column, pool[1])] : [span(row, pool[0]), span(column, pool[1])];
    const value = Array.from(values.subarray(at * depth, (at + 1) * depth), format).join(", ");
    const name = channels.length ? `channel ${channels[tile]}${dead.includes(channels[tile]) ? " (dead)" : ""}  ` : "";
    return { text: `${name}${rows * columns > 1 ? `[${place.join(", ")}]` : ""}\n${value}`.trim(), value: channels[tile] };
  }

  withImage(component, (image) =>
    canvasFigure(component, (width, context) => {
      const dots = rows * columns === 1 && count > 96;
      const side = tileSize || (count <= 8 ? 176 : count <= 32 ? 108 : rows * columns <= 64 ? 56 : 84);
      const crisp = (size) => (size >= 1 ? Math.floor(size) : size);
      let cellX, cellY;
      if (count === 1) {
        cellX = crisp(Math.min((width - 2) / columns, 56));
        cellY = crisp(Math.min(Math.max(tileSize || 520, rows) / rows, 56));
        [cellX, cellY] = [Math.min(cellX, cellY * (rows > 8 * columns ? 64 : 1)), Math.min(cellY, cellX * (columns > 8 * rows ? 24 : 1))];
      } else {
        cellX = cellY = dots ? 14 : Math.max(crisp(Math.min(side / Math.max(rows, columns), rows * columns === 1 ? 34 : 40)), 1);
      }
      const tileWidth = columns * cellX, tileHeight = rows * cellY, labelled = channels.length && !dots;
      const stepX = dots ? 15 : Math.max(tileWidth, labelled ? 28 : 0) + 6, stepY = tileHeight + (dots ? 1 : labelled ? 22 : 4);
      const across = Math.max(Math.floor((width + 2) / stepX), 1);
      const top = legend.stops || legend.special.length ? LEGEND_HEIGHT : 3;
      const corner = (tile) => [2 + (tile % across) * stepX, top + Math.floor(tile / across) * stepY];
      return {
        height: top + Math.ceil(count / across) * stepY,
        draw() {
          drawLegend(context, legend, 2);
          for (let tile = 0; tile < count; tile++) {
            const [x, y] = corner(tile), isDead = dead.includes(channels[tile]), isSelected = channels[tile] === selected;
            context.drawImage(image, 0, tile * rows, columns, rows, x, y, tileWidth, tileHeight);
            context.strokeStyle = isSelected ? "#2f86c1" : isDead ? "#d55e00" : context.faint;
            context.lineWidth = isSelected || isDead ? 2 : 1;
            context.strokeRect(x - 0.5, y - 0.5, tileWidth + 1, tileHeight + 1);
            if (!labelled) continue;
            context.fillStyle = isDead ? "#d55e00" : context.ink;
            context.fillText(channels[tile] + (isDead && stepX > 44 ? " dead" : ""), x, y + tileHeight + 10);
          }
          for (const [tile, row, column] of rings) {
            const [x, y] = corner(tile);
            for (const [colour, lineWidth] of [["#fff", 5], ["#f0f", 2.5]]) {
              Object.assign(context, { strokeStyle: colour, lineWidth }).beginPath();
              context.arc(x + (column + 0.5) * cellX, y + (row + 0.5) * cellY, 9, 0, 7);
              context.stroke();
            }
          }
          const unused = wrapped ? rows * columns - wrapped : 0;
          context.clearRect(2 + (columns - unused) * cellX, top + tileHeight - cellY, unused * cellX, cellY);
        },
        at(x, y) {
          const tile = Math.floor((y - top) / stepY) * across + Math.floor((x - 2) / stepX);
          if (y < top || x < 2 || x - 2 >= across * stepX || tile >= count) return null;
          const [left, above] = corner(tile), column = Math.floor((x - left) / cellX), row = Math.floor((y - above) / cellY);
          return column < columns && row < rows ? describe(tile, row, column) : null;
        },
      };
    }),
  );
}

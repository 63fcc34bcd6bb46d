const ROWS_PER_PANEL = 512; // Every row gets a pixel at least, so a long map is set in panels side by side.

function draw(component) {
  const { title, rows, columns, rowTitle, columnTitle, legend, writeValues, height, flagged, ringed, isSquare } = component.data;
  const values = floatsOf(component.data.values);
  const shortened = (text) => (text.length > 38 ? `…${text.slice(-37)}` : text);

  withImage(component, (image) => {
    const reader = new OffscreenCanvas(columns.length, rows.length).getContext("2d");
    reader.drawImage(image, 0, 0);
    const pixels = reader.getImageData(0, 0, columns.length, rows.length).data;
    canvasFigure(component, (width, context) => {
      const widest = (labels) => Math.max(...labels.map((label) => context.measureText(shortened(label)).width));
      const panels = Math.ceil(rows.length / ROWS_PER_PANEL), perPanel = Math.ceil(rows.length / panels);
      const margin = widest(rows) + (rowTitle ? 30 : 10), panelWidth = width / panels;
      const cellX = Math.min((panelWidth - margin - 14) / columns.length, isSquare ? 26 : writeValues ? 76 : 130);
      const usual = isSquare ? Math.max(cellX, Math.min(13, 420 / rows.length)) : Math.max(Math.min(Math.floor(600 / perPanel), writeValues ? 32 : 18), 1);
      const cellY = height ? height / rows.length : Math.min(usual, 700 / perPanel);
      const top = LEGEND_HEIGHT, bottom = top + perPanel * cellY;
      // Names are slanted rather than left out, where there is room for each.
      const slant = columns.some(isNaN) && cellX >= 10 && widest(columns) + 4 > cellX ? 0.8 * widest(columns) : 0;
      return {
        height: bottom + 38 + slant,
        draw() {
          drawLegend(context, legend, 0, title);
          for (let panel = 0; panel < panels; panel++) {
            const left = Math.round(panel * panelWidth + margin), first = panel * perPanel, count = Math.min(perPanel, rows.length - first);
            context.drawImage(image, 0, first, columns.length, count, left, top, columns.length * cellX, count * cellY);
            context.strokeStyle = context.faint;
            context.strokeRect(left - 0.5, top - 0.5, columns.length * cellX + 1, count * cellY + 1);
            Object.assign(context, { fillStyle: "#d55e00", textAlign: "left" });
            for (const row of flagged.filter((row) => row >= first && row < first + count))
              context.fillText("◀", left + columns.length * cellX + 2, top + (row - first + 0.5) * cellY);
            Object.assign(context, { fillStyle: context.ink, textAlign: "right" });
            for (let row = 0; row < count; row += cellY >= 12 ? 1 : 2 ** Math.ceil(Math.log2(20 / cellY)))
              context.fillText(shortened(rows[first + row]), left - 6, top + (row + 0.5) * cellY);
            context.textAlign = "center";
            const every = Math.ceil((widest(columns) + (writeValues ? 2 : 16)) / cellX);
            for (let column = 0; column < columns.length; column += slant ? 1 : every) {
              context.save();
              context.translate(left + (column + 0.5) * cellX, bottom + (slant ? 7 : 11));
              if (slant) Object.assign(context, { textAlign: "right" }).rotate(-0.9);
              context.fillText(shortened(columns[column]), 0, 0);
              context.restore();
            }
            context.fillText(columnTitle, left + (columns.length * cellX) / 2, bottom + 29 + slant);
          }
          for (const [row, column] of ringed) {
            const x = Math.floor(row / perPanel) * panelWidth + margin + (column + 0.5) * cellX, y = top + ((row % perPanel) + 0.5) * cellY;
            ring(context, x, y, Math.max(Math.min(cellX, cellY) / 2 - 2, 5), "#e6002e");
          }
          if (writeValues && cellY >= 14 && cellX >= 17)
            values.forEach((value, at) => {
              if (!pixels[4 * at + 3]) return;
              context.fillStyle = pixels[4 * at + 1] > 140 ? "#000" : "#fff";
              context.fillText(format(value), margin + ((at % columns.length) + 0.5) * cellX, top + (Math.floor(at / columns.length) + 0.5) * cellY);
            });
          context.fillStyle = context.ink;
          context.rotate(-Math.PI / 2);
          context.fillText(rowTitle, -(top + bottom) / 2, 7);
        },
        at(x, y) {
          const panel = Math.floor(x / panelWidth), column = Math.floor((x - panel * panelWidth - margin) / cellX);
          const row = panel * perPanel + Math.floor((y - top) / cellY), at = row * columns.length + column;
          if (y < top || y >= bottom || column < 0 || column >= columns.length || row >= rows.length) return null;
          const place = `${rowTitle} ${rows[row]}, ${columnTitle} ${columns[column]}`.trim();
          return pixels[4 * at + 3] ? { text: `${place}\n${title}: ${format(values[at])}`, value: [row, column] } : { text: place };
        },
      };
    });
  });
}

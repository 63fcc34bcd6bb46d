const HEIGHT = 540, MARGIN = 36, MOST_LABELS = 80;

function draw(component) {
  const { labels, palette, marked, legend, colouredBy, map } = component.data;
  const points = floatsOf(component.data.points), groups = bytesOf(component.data.groups), count = labels.length;
  const parent = component.parentElement;
  if (parent.view?.map !== map) parent.view = { map, zoom: 1, x: 0, y: 0 };
  const view = parent.view, fills = palette.map((colour) => `rgb(${colour})`);
  const byGroup = palette.map(() => []);
  groups.forEach((group, at) => byGroup[group].push(at));

  const { canvas, render } = canvasFigure(component, (width, context) => {
    const x = (at) => view.x + view.zoom * (MARGIN + points[2 * at] * (width - 2 * MARGIN - 30));
    const y = (at) => view.y + view.zoom * (HEIGHT - MARGIN - points[2 * at + 1] * (HEIGHT - 2 * MARGIN - 10));
    const inside = (at) => x(at) > 0 && x(at) < width && y(at) > LEGEND_HEIGHT && y(at) < HEIGHT;
    return {
      height: HEIGHT,
      draw() {
        const visible = [], size = Math.min((count > 5000 ? 2 : count > 300 ? 4 : 8) * view.zoom ** 0.3, 8);
        context.globalAlpha = marked.length > 1 && count > 300 ? 0.35 : 0.8;
        byGroup.forEach((members, group) => {
          context.fillStyle = fills[group];
          for (const at of members) {
            if (!inside(at)) continue;
            context.fillRect(x(at) - size / 2, y(at) - size / 2, size, size);
            if (visible.length <= 4 * MOST_LABELS) visible.push(at);
          }
        });
        Object.assign(context, { globalAlpha: 1, strokeStyle: "#d55e00", lineWidth: 2 });
        for (const at of marked.filter(inside)) {
          context.beginPath();
          context.arc(x(at), y(at), 6, 0, 7);
          context.stroke();
        }
        const taken = [];
        context.fillStyle = context.ink;
        for (const at of [...marked.filter(inside).slice(0, MOST_LABELS), ...(visible.length <= 4 * MOST_LABELS ? visible : [])]) {
          const left = x(at) + 9, right = left + context.measureText(labels[at]).width;
          if (taken.some(([l, r, top]) => left < r && right > l && Math.abs(top - y(at)) < 12)) continue;
          taken.push([left, right, y(at)]);
          context.fillText(labels[at], left, y(at));
        }
        drawLegend(context, legend, 0, colouredBy);
        Object.assign(context, { strokeStyle: context.faint, lineWidth: 1 });
        context.strokeRect(0.5, LEGEND_HEIGHT - 0.5, width - 1, HEIGHT - LEGEND_HEIGHT);
      },
      at(mouseX, mouseY) {
        let nearest = -1, least = 144;
        for (let at = 0; at < count; at++) {
          const distance = (x(at) - mouseX) ** 2 + (y(at) - mouseY) ** 2;
          if (distance < least) [nearest, least] = [at, distance];
        }
        return nearest < 0 ? null : { text: labels[nearest], value: nearest };
      },
    };
  });

  let frame;
  const redraw = () => (cancelAnimationFrame(frame), (frame = requestAnimationFrame(render)));
  canvas.onwheel = (event) => {
    event.preventDefault();
    const factor = Math.max(Math.exp(-event.deltaY / 400), 0.5 / view.zoom);
    view.x = event.offsetX + (view.x - event.offsetX) * factor;
    view.y = event.offsetY + (view.y - event.offsetY) * factor;
    view.zoom *= factor;
    redraw();
  };
  canvas.onpointerdown = () => (canvas.dragged = false);
  canvas.onpointermove = (event) => {
    if (!event.buttons || !(event.movementX || event.movementY)) return;
    canvas.dragged = true;
    view.x += event.movementX;
    view.y += event.movementY;
    redraw();
  };
  canvas.ondblclick = () => (Object.assign(view, { zoom: 1, x: 0, y: 0 }), redraw());
}

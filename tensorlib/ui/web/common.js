// Shared by the figures. Text from a user's file only ever goes through textContent or fillText.
const LEGEND_HEIGHT = 28;

function element(parent, tag, className, text) {
  const made = parent.appendChild(document.createElement(tag));
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

function freshRoot(component) {
  const old = component.parentElement.querySelector(".figure");
  old?.observer?.disconnect();
  const root = element(component.parentElement, "div", "figure");
  old?.remove();
  return root;
}

const pick = (component, value) => component.setTriggerValue("pick", { value });

function makePickable(component, card, value) {
  if (!component.data.pickable) return;
  card.classList.add("pickable");
  card.tabIndex = 0;
  card.setAttribute("role", "button");
  card.onclick = () => pick(component, value);
  card.onkeydown = (event) => event.key === "Enter" && card.click();
}

const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
const floatsOf = (base64) => new Float32Array(bytesOf(base64).buffer);
const imageOf = (base64) => createImageBitmap(new Blob([bytesOf(base64)], { type: "image/png" }));

function format(value) {
  if (!Number.isFinite(value) || (Number.isInteger(value) && Math.abs(value) <= 2 ** 24)) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(4) : String(Number(value.toPrecision(6)));
}

function ring(context, x, y, radius, colour) {
  for (const [strokeStyle, lineWidth] of [["#fff", 4.5], [colour, 2.5]]) {
    Object.assign(context, { strokeStyle, lineWidth }).beginPath();
    context.arc(x, y, radius, 0, 7);
    context.stroke();
  }
}

function drawLegend(context, legend, x, title) {
  context.textAlign = "left";
  const write = (text) => {
    context.fillStyle = context.ink;
    context.fillText(text, x, 10);
    x += context.measureText(text).width + 6;
  };
  if (title) write(title + "   ");
  if (legend.stops) {
    write(legend.low);
    const gradient = context.createLinearGradient(x, 0, x + 120, 0);
    legend.stops.forEach((stop, at) => gradient.addColorStop(at / (legend.stops.length - 1), `rgb(${stop})`));
    context.fillStyle = gradient;
    context.fillRect(x, 5, 120, 10);
    x += 126;
    write(legend.high);
  }
  for (const [name, colour] of legend.special) {
    context.fillStyle = colour;
    context.fillRect(x + 8, 5, 10, 10);
    x += 22;
    write(name);
  }
}

// A canvas that fills its column. `layout(width, context)` gives {height, draw(), at(x, y)}; `at` gives {text, value}.
function canvasFigure(component, layout) {
  const root = freshRoot(component);
  const canvas = element(root, "canvas");
  const tip = element(root, "div", "tip");
  const context = canvas.getContext("2d");
  let current, drawnWidth;
  function render() {
    const width = (drawnWidth = root.clientWidth), ratio = window.devicePixelRatio || 1, style = getComputedStyle(root);
    if (!width) return;
    context.font = `12px ${style.fontFamily}`;
    current = layout(width, context);
    Object.assign(canvas, { width: width * ratio, height: current.height * ratio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${current.height}px` });
    context.scale(ratio, ratio);
    context.fillStyle = style.getPropertyValue("--st-background-color");
    context.fillRect(0, 0, width, current.height);
    Object.assign(context, { font: `12px ${style.fontFamily}`, textBaseline: "middle", imageSmoothingEnabled: false });
    Object.assign(context, { ink: style.color, paper: style.getPropertyValue("--st-background-color"), faint: style.getPropertyValue("--st-border-color") });
    current.draw();
  }
  canvas.onmousemove = (event) => {
    const hit = current?.at(event.offsetX, event.offsetY);
    tip.style.display = hit ? "block" : "none";
    canvas.style.cursor = hit?.value !== undefined && component.data.pickable ? "pointer" : "crosshair";
    if (!hit) return;
    tip.textContent = hit.text;
    tip.style.left = `${Math.max(Math.min(event.offsetX + 14, root.clientWidth - tip.offsetWidth), 0)}px`;
    tip.style.top = `${event.offsetY + (event.offsetY > tip.offsetHeight + 10 ? -tip.offsetHeight - 10 : 18)}px`;
  };
  canvas.onmouseleave = () => (tip.style.display = "none");
  canvas.onclick = (event) => {
    const hit = current?.at(event.offsetX, event.offsetY);
    if (hit?.value !== undefined && component.data.pickable && !canvas.dragged) pick(component, hit.value);
  };
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", component.data.name);
  root.observer = new ResizeObserver(() => root.clientWidth !== drawnWidth && requestAnimationFrame(render));
  root.observer.observe(root);
  render();
  return { canvas, render };
}

// Decoding takes a moment, in which newer data may have come.
function withImage(component, use) {
  const parent = component.parentElement, turn = (parent.turn = {});
  imageOf(component.data.png).then((image) => parent.turn === turn && use(image));
}

// Each figure's own file follows this one, and defines draw.
export default (component) => draw({ ...component, data: JSON.parse(new TextDecoder().decode(component.data)) });

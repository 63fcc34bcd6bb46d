// Streamlit's uploader takes drops only on itself, and loses the paths inside a dragged folder.
// Here a drop anywhere is walked, and handed to the uploader as files that have their paths for names.
if (!window.loupeDrop) {
  window.loupeDrop = true;
  const OURS = ".st-key-dropper input[type=file]";
  const NOT_SENT = /^(\..*|__pycache__|__MACOSX|node_modules)$/;
  const isForUs = (event) =>
    event.dataTransfer?.types.includes("Files") && !event.target.closest?.("[data-testid=stMain] [data-testid=stFileUploader]");
  const ask = (call) => new Promise((resolve, reject) => call(resolve, reject));

  // Gives each path with its file, or without one if it can't be read or isn't worth sending.
  async function walk(entry) {
    const path = entry.fullPath.slice(1);
    try {
      if (entry.isFile) return [[path, await ask(entry.file.bind(entry))]];
      if (NOT_SENT.test(entry.name) && path.includes("/")) return [[path, null]];
      const reader = entry.createReader();
      const inside = [];
      // A folder is given a hundred entries at a time.
      for (let some; (some = await ask(reader.readEntries.bind(reader))).length; ) inside.push(...some);
      return (await Promise.all(inside.map(walk))).flat();
    } catch {
      return [[path, null]];
    }
  }

  function handOver(found) {
    const input = document.querySelector(OURS);
    if (!input || !found.length) return;
    const transfer = new DataTransfer();
    for (const [path, file] of found) if (file) transfer.items.add(new File([file], path));
    transfer.items.add(new File([JSON.stringify(found.map(([path]) => path))], ".dropped.json"));
    input.files = transfer.files;
    input.dispatchEvent(Object.assign(new Event("change", { bubbles: true }), { isHandedOver: true }));
  }

  let fading;
  for (const type of ["dragenter", "dragover"]) {
    addEventListener(type, (event) => {
      if (!isForUs(event)) return;
      event.preventDefault();
      event.stopPropagation();
      document.body.classList.add("dropping");
      clearTimeout(fading);
      fading = setTimeout(() => document.body.classList.remove("dropping"), 600);
    }, true);
  }

  addEventListener("drop", async (event) => {
    if (!isForUs(event)) return;
    event.preventDefault();
    event.stopPropagation();
    document.body.classList.remove("dropping");
    // The items are gone after the first wait.
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const dropped = items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
    handOver((await Promise.all(dropped.map(([entry, file]) => (entry ? walk(entry) : [[file.name, file]])))).flat());
  }, true);

  addEventListener("change", (event) => {
    if (event.isHandedOver || !event.target.matches?.(OURS)) return;
    event.stopPropagation();
    handOver([...event.target.files].map((file) => [file.webkitRelativePath || file.name, file]));
  }, true);
}

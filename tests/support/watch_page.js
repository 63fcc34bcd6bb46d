// Lets a test wait for exactly as long as the page is busy. DELAY is the link's, in milliseconds each way.
{
  const RERUN = 11, NEW_SESSION = 4, FINISHED = 6, INTERRUPTED = 2; // From Streamlit's protocol.
  const LONGEST_DEBOUNCE = 300;
  const timers = new Set(), { setTimeout: start, clearTimeout: stop } = window;
  let awaited = NEW_SESSION;
  const waiting = [];

  window.setTimeout = (act, milliseconds = 0, ...rest) => {
    const timer = start(() => (timers.delete(timer), act(...rest)), milliseconds);
    if (milliseconds <= LONGEST_DEBOUNCE) timers.add(timer);
    return timer;
  };
  window.clearTimeout = (timer) => (timers.delete(timer), stop(timer));

  // Gives a protobuf message's fields by number: the value of an integer, and the length of anything else.
  function fieldsOf(buffer) {
    const bytes = new Uint8Array(buffer), fields = {};
    let at = 0;
    const integer = () => (bytes[at] & 127) + (bytes[at++] > 127 ? 128 * integer() : 0);
    while (at < bytes.length) {
      const tag = integer(), value = (fields[tag >> 3] = integer());
      if (tag & 7) at += value;
    }
    return fields;
  }

  const later = (act) => (DELAY ? setTimeout(act, DELAY) : act());
  const { send, addEventListener } = WebSocket.prototype;
  WebSocket.prototype.send = function (data) {
    if (RERUN in fieldsOf(data)) awaited = NEW_SESSION;
    later(() => send.call(this, data));
  };
  WebSocket.prototype.addEventListener = function (type, listener) {
    const receive = (event) => {
      const fields = fieldsOf(event.data);
      if (NEW_SESSION in fields) awaited = FINISHED;
      if (awaited === FINISHED && FINISHED in fields && fields[FINISHED] !== INTERRUPTED) awaited = null;
      listener(event);
      if (!awaited) for (const wake of waiting.splice(0)) wake();
    };
    addEventListener.call(this, type, type === "message" ? (event) => later(() => receive(event)) : listener);
  };

  const isIdle = () =>
    !awaited &&
    !timers.size &&
    document.querySelector("[data-testid=stApp]")?.dataset.testScriptState === "notRunning" &&
    !document.querySelector("[data-testid=stSkeleton], [data-stale=true]") &&
    [...document.querySelectorAll("[data-testid=stBidiComponentIsolated]")].every((host) => host.shadowRoot?.querySelector(".figure"));

  // What follows from an action may take a frame or two to begin.
  window.settled = async () => {
    for (let frames = 0; frames < 3; frames = isIdle() ? frames + 1 : 0) {
      // Asking for frames all through the server's turn would keep the browser drawing.
      if (awaited) await new Promise((wake) => waiting.push(wake));
      await new Promise(requestAnimationFrame);
    }
    return true;
  };
}

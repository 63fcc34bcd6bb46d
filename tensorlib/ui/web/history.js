// Streamlit makes a history entry for a change of page, and another for each change of the parameters.
// Here each action of the user's makes one entry, and whatever follows from it amends that entry.
if (!window.loupeHistory) {
  window.loupeHistory = true;
  let hasActed = false;
  for (const type of ["pointerdown", "click", "keydown", "drop", "change"]) addEventListener(type, () => (hasActed = true), true);
  addEventListener("popstate", () => (hasActed = false));
  const push = history.pushState.bind(history);
  history.pushState = (...entry) => {
    if (hasActed) push(...entry);
    else history.replaceState(...entry);
    hasActed = false;
  };
}

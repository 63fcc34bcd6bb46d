// On plain HTTP, browsers have no clipboard API, and Streamlit's copy buttons would do nothing.
if (!navigator.clipboard) {
  const writeText = async (text) => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    // Safari copies only while something is selected.
    const shown = [...document.querySelectorAll("code")].find((code) => code.textContent.trim() === text.trim());
    if (shown) getSelection().selectAllChildren(shown);
    document.addEventListener("copy", fill);
    const hasCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    if (!hasCopied) throw new Error("The browser refused to copy.");
  };
  Object.defineProperty(navigator, "clipboard", { value: { writeText }, configurable: true });
}

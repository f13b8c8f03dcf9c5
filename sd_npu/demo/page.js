// What Gradio's components lack. `BARRED` holds the selectors of the choices that cannot run here.

const HANDLE = ".images [data-testid=slider]";
const STEPS = { ArrowLeft: -5, ArrowDown: -5, ArrowRight: 5, ArrowUp: 5, Home: -100, End: 100 };

// Gradio can neither disable one choice of several, nor give its slider to the keyboard.
new MutationObserver(() => {
  BARRED.forEach((selector) => document.querySelector(selector)?.toggleAttribute("disabled", true));
  const handle = document.querySelector(`${HANDLE}:not([tabindex])`);
  if (handle) {
    Object.assign(handle, { tabIndex: 0, role: "slider", ariaLabel: "Share of the stock image", ariaValueNow: 50 });
  }
  // What is announced must change inside an element that stays. The progress, which ticks, lies outside this one.
  document.querySelector("#status .html-container:not([aria-live])")?.setAttribute("aria-live", "polite");
}).observe(document, { childList: true, subtree: true });

function middleOf(element) {
  const box = element.getBoundingClientRect();
  return box.left + box.width / 2;
}

// Drags the handle as a mouse would, which is the one way in which Gradio moves it.
function dragTo(handle, x) {
  const box = handle.parentElement.getBoundingClientRect();
  const to = Math.min(Math.max(x, box.left), box.right);
  const send = (target, type, clientX) =>
    target.dispatchEvent(new MouseEvent(type, { bubbles: true, view: window, clientX, clientY: box.top }));
  send(handle, "mousedown", middleOf(handle));
  send(window, "mousemove", to);
  send(window, "mouseup", to);
  handle.ariaValueNow = Math.round((100 * (to - box.left)) / box.width);
}

addEventListener("keydown", (event) => {
  if (event.target.matches?.(HANDLE) && event.key in STEPS) {
    event.preventDefault();
    dragTo(event.target, middleOf(event.target) + (STEPS[event.key] / 100) * event.target.parentElement.clientWidth);
  }
});

// Gradio takes every touch on the images. Here a sideways one moves the handle, and the browser scrolls for the rest.
let firstTouch, isSideways;
for (const type of ["touchstart", "touchmove", "touchend"]) {
  const follow = (event) => {
    const handle = event.target.closest?.(".images [role=none]")?.closest(".block").querySelector(HANDLE);
    if (!handle) return;
    event.stopPropagation();
    const touch = event.changedTouches[0];
    if (type == "touchstart") [firstTouch, isSideways] = [touch, undefined];
    const [across, down] = ["clientX", "clientY"].map((axis) => Math.abs(touch[axis] - firstTouch[axis]));
    if (type == "touchmove") isSideways ??= across > down;
    if (isSideways) dragTo(handle, touch.clientX);
  };
  addEventListener(type, follow, { capture: true, passive: true });
}

// Once a login has ended, Gradio says "Error" and no more.
const plainFetch = window.fetch;
window.fetch = async (...request) => {
  const reply = await plainFetch(...request);
  if (reply.status == 401 && document.querySelector("#status") && !document.querySelector("#logged-out")) {
    const notice = '<p id="logged-out" class="fallback" role="alert">Your login has ended. <a href="">Log in again</a>.</p>';
    document.querySelector("#status").insertAdjacentHTML("beforebegin", notice);
  }
  return reply;
};

// Numbers and times, in the viewer's language and time zone.

export const number = new Intl.NumberFormat().format;

const dateFormat = (options) => new Intl.DateTimeFormat(undefined, options).format;
const DAY = { month: "short", day: "numeric" };
const MINUTE = { hour: "numeric", minute: "2-digit" };

export const day = dateFormat(DAY);
export const minute = dateFormat(MINUTE);
export const second = dateFormat({ ...MINUTE, second: "2-digit" });
export const dayAndMinute = dateFormat({ ...DAY, ...MINUTE });

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// Writes the chat page's vendor/ folder from the pinned packages. Run `npm ci && npm run build` here.

import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const outdir = "../../crates/server/src/page/vendor";
const banner = "/* Made by tools/page-libraries. The licences are in LICENSES.txt, beside this file. */";

const { metafile } = await build({
  entryPoints: { libraries: "entry.js" },
  outdir,
  bundle: true,
  minify: true,
  format: "esm",
  loader: { ".woff2": "dataurl" },
  banner: { js: banner, css: banner },
  legalComments: "none",
  metafile: true,
});

function notice(folder) {
  const { name, version, license } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  const files = readdirSync(folder).filter((file) => /^licen[cs]e/i.test(file));
  if (files.length === 0) throw new Error(`${name} has no licence file, so it cannot be shipped`);
  const texts = files.map((file) => readFileSync(`${folder}/${file}`, "utf8").replaceAll("\r\n", "\n").trim());
  return ["=".repeat(80), `${name} ${version}: ${license}`, "-".repeat(80), ...texts, ""].join("\n");
}

const inputs = Object.values(metafile.outputs).flatMap((output) => Object.keys(output.inputs));
const folders = new Set(inputs.flatMap((path) => path.match(/^.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []));
const notices = [...folders].sort().map(notice);
writeFileSync(`${outdir}/LICENSES.txt`, ["Soliton's chat page includes these packages.\n", ...notices].join("\n"));

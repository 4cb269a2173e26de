//! Decode with the prefill kernels. The megakernel reads host weights in place, so when they cannot be pinned
//! each token's rows run here as one chunk, and the weights are staged.

use soliton_graph::{Graph, Pictures, TokenId};
use soliton_plan::{Element, Error, Launch, OnStep, Span, Target};

use super::gemm::ROW_MULTIPLE;
use super::{Bound, Input, Program, Sequence};

/// Projections are f32, as an adapted plan's are, so that a row keeps its bits beside one with an adapter.
pub fn target(graph: &Graph, rows: usize) -> Target {
    let rows = rows.next_power_of_two().max(ROW_MULTIPLE);
    Target { decode: true, rows, output_rows: rows, projections: Element::F32, ..super::target(graph, rows) }
}

impl Program {
    pub fn decode(
        &mut self,
        bound: &mut Bound<'_>,
        launch: &Launch<'_>,
        mut trace: Option<&mut Vec<Span>>,
        on_step: OnStep<'_>,
    ) -> Result<(), Error> {
        let mut tokens: Vec<TokenId> = launch.rows.iter().map(|row| row.token).collect();
        let mut processors_by_row: Vec<_> = launch.rows.iter().map(|row| row.processors.cloned()).collect();
        let mut finished = vec![false; tokens.len()];
        let mut elapsed = 0;
        for step in 0..launch.steps {
            let sequences: Vec<_> = (launch.rows.iter().enumerate())
                .map(|(at, row)| Sequence {
                    rows: at..at + 1,
                    position: row.position + step,
                    rope_lag: row.rope_lag,
                    lora: row.lora,
                    pages: row.pages,
                    state: row.state,
                    state_before: launch.state_before(at),
                    snapshots: &[],
                })
                .collect();
            let requests =
                launch.rows.iter().zip(&processors_by_row).map(|(row, processors)| (row.sampling, processors.as_ref()));
            let choices = self.sampler.choices(&requests.collect::<Vec<_>>())?;
            let input = Input {
                tokens: &tokens,
                pictures: Pictures::default(),
                sequences: &sequences,
                choices: &choices,
                finished: choices.len(),
            };
            let mut spans = Vec::new();
            let picked = self.run(bound, &input, trace.is_some().then_some(&mut spans), None)?.unpaused();
            let origin = elapsed;
            for span in spans {
                let [taken, ready, done] = [span.taken, span.ready, span.done].map(|time| origin + time);
                if let Some(trace) = &mut trace {
                    trace.push(Span { token: step as u32, taken, ready, done, ..span });
                }
                elapsed = elapsed.max(done);
            }
            tokens = picked.iter().map(|picked| picked.token).collect();
            for (at, &token) in tokens.iter().enumerate() {
                finished[at] |= launch.rows[at].stops.contains(&token);
                if let Some(processors) = &mut processors_by_row[at] {
                    processors.push(token);
                }
            }
            if on_step(&picked).is_break() || !finished.contains(&false) {
                break;
            }
        }
        Ok(())
    }
}

//! The live view of a run.
//!
//! It is drawn below the cursor, which then goes back up, and the terminal's modes are never changed. So earlier output
//! stays in view, and neither a kill nor an `exec` leaves anything to restore.

use std::fmt::Write;
use std::time::{Duration, Instant};

use console::{Term, style};
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Axis, Block, Chart, Dataset, GraphType, LineGauge, Paragraph, Widget, Wrap};
use soliton_train::{Metrics, Point, Progress, Sample};

use super::console::both_rewards;
use crate::output::{printable, size};

const INTERVAL: Duration = Duration::from_millis(500);
/// Rows and columns. A smaller terminal gets plain lines.
const LEAST: (u16, u16) = (16, 50);
const MOST: (u16, u16) = (22, 120);
const TRAINING: Color = Color::Indexed(6);
const HELD_OUT: Color = Color::Indexed(3);
const FAINT: Color = Color::Indexed(244);
const ERASE_BELOW: &str = "\x1b[J";
const ERASE_LINE: &str = "\x1b[K";

pub struct Dashboard {
    terminal: Term,
    view: View,
    next: Instant,
}

#[derive(Default)]
struct View {
    metrics: Metrics,
    steps: u64,
    /// Training and held-out losses, by step.
    curves: [Vec<(f64, f64)>; 2],
    held_out: Option<Point>,
    held_out_rewards: String,
    memory: u64,
    time_left: Duration,
    saved: Option<u64>,
    sample: Option<Sample>,
}

impl Dashboard {
    /// If standard error is a terminal that can show it.
    pub fn open() -> Option<Self> {
        let terminal = Term::stderr();
        let (rows, columns) = terminal.size_checked().filter(|_| terminal.is_term() && !console::is_dumb())?;
        (rows >= LEAST.0 && columns >= LEAST.1).then(|| Self { terminal, view: View::default(), next: Instant::now() })
    }

    pub fn stepped(&mut self, &Progress { metrics, steps, curves, memory, time_left }: &Progress<'_>) {
        let view = &mut self.view;
        (view.metrics, view.steps, view.memory, view.time_left) = (*metrics, steps, memory, time_left);
        view.held_out = curves.held_out.last().copied();
        if metrics.eval_loss.is_some() {
            [_, view.held_out_rewards] = both_rewards(metrics.rewards);
        }
        if Instant::now() >= self.next || metrics.step == steps {
            view.curves = curves.thinned(2 * usize::from(MOST.1));
            self.draw(true);
        }
    }

    pub fn saved(&mut self, step: u64) {
        self.view.saved = Some(step);
    }

    pub fn sampled(&mut self, sample: Sample) {
        self.view.sample = Some(sample);
    }

    /// Leaves the last frame above what is printed next, or erases it.
    pub fn close(mut self, keep: bool) {
        if keep && self.view.steps > 0 {
            self.draw(false);
        } else {
            let _ = self.terminal.write_str(&format!("\r{ERASE_BELOW}"));
        }
    }

    fn draw(&mut self, rewind: bool) {
        // The last column would wrap, and the cursor's own row stays empty.
        let (rows, columns) = self.terminal.size();
        let area = Rect::new(0, 0, columns.saturating_sub(1).clamp(1, MOST.1), rows.saturating_sub(2).clamp(1, MOST.0));
        let mut buffer = Buffer::empty(area);
        self.view.render(&mut buffer);
        let mut frame = format!("\r{ERASE_LINE}\n");
        for row in buffer.content.chunks(area.width.into()) {
            // A wide character covers the cell after it.
            let mut covered = 0;
            for run in row.chunk_by(|left, right| left.fg == right.fg) {
                let mut text = String::new();
                for cell in run {
                    if covered == 0 {
                        text.push_str(cell.symbol());
                        covered = Span::raw(cell.symbol()).width().max(1);
                    }
                    covered -= 1;
                }
                let _ = match run[0].fg {
                    Color::Indexed(colour) => write!(frame, "{}", style(text).for_stderr().color256(colour)),
                    _ => frame.write_str(&text),
                };
            }
            let _ = writeln!(frame, "{ERASE_LINE}");
        }
        frame.push_str(ERASE_BELOW);
        if rewind {
            let _ = write!(frame, "\x1b[{}A", area.height + 1);
        }
        // A terminal that has gone is no reason to stop training.
        let _ = self.terminal.write_str(&frame);
        self.next = Instant::now() + INTERVAL;
    }
}

/// On one line, and with nothing that a terminal would obey.
fn flat(text: &str) -> String {
    printable(text).replace('\n', "↵").replace('\t', " ")
}

impl View {
    fn render(&self, buffer: &mut Buffer) {
        let lines = self.figures();
        let heights =
            [Constraint::Length(1), Constraint::Length(lines.len() as u16), Constraint::Fill(1), Constraint::Length(5)];
        let [gauge, figures, chart, sample] = Layout::vertical(heights).areas(buffer.area);
        let step = self.metrics.step;
        LineGauge::default()
            .label(format!("step {step}/{}, {} left", self.steps, humantime::format_duration(self.time_left)))
            .ratio(step as f64 / self.steps as f64)
            .filled_symbol("━")
            .filled_style(TRAINING)
            .unfilled_style(FAINT)
            .render(gauge, buffer);
        Paragraph::new(lines).render(figures, buffer);
        self.chart().render(chart, buffer);
        self.sample(sample.width).render(sample, buffer);
    }

    fn figures(&self) -> Vec<Line<'static>> {
        let Metrics { loss, lr, grad_norm, tok_s, rewards, .. } = self.metrics;
        let [trained, _] = both_rewards(rewards);
        let mut losses = vec![format!("loss {loss:.4}{trained}").fg(TRAINING)];
        let mut held_out = self.held_out.map(|point| format!("held out {:.4}{}", point.loss, self.held_out_rewards));
        // With rewards it needs a line of its own.
        losses.extend(held_out.take_if(|_| trained.is_empty()).map(|text| format!("   {text}").fg(HELD_OUT)));
        losses.push(format!("   lr {lr:.2e}   gradient {grad_norm:.2}").into());
        let saved = self.saved.map(|step| format!("   saved step {step}")).unwrap_or_default();
        let speed = format!("{tok_s:.0} tokens/s   memory {}{saved}", size(self.memory));
        [Some(losses.into()), held_out.map(|text| text.fg(HELD_OUT).into()), Some(speed.into())]
            .into_iter()
            .flatten()
            .collect()
    }

    fn chart(&self) -> Chart<'_> {
        let losses = || self.curves.iter().flatten().map(|&(_, loss)| loss);
        let (low, high) = (losses().fold(f64::INFINITY, f64::min) * 0.98, losses().fold(1e-3, f64::max) * 1.02);
        let curve = |(points, colour)| {
            Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line).style(colour).data(points)
        };
        let steps =
            Axis::default().bounds([0.0, self.steps as f64]).labels([0, self.steps].map(|step| step.to_string()));
        let loss = Axis::default()
            .bounds([low, high])
            .labels([low, (low + high) / 2.0, high].map(|loss| format!("{loss:.2}")));
        let curves = self.curves.iter().map(Vec::as_slice).zip([TRAINING, HELD_OUT]).map(curve).collect();
        Chart::new(curves).x_axis(steps.style(FAINT)).y_axis(loss.style(FAINT))
    }

    fn sample(&self, width: u16) -> Paragraph<'_> {
        let Some(Sample { step, prompt, reply }) = &self.sample else { return Paragraph::default() };
        let prompt: Vec<_> = flat(prompt).chars().collect();
        let cut = prompt.len().saturating_sub(width.into());
        let prompt: String = (cut > 0).then_some(&'…').into_iter().chain(&prompt[cut..]).collect();
        Paragraph::new(Line::from(vec![prompt.fg(FAINT), flat(reply).into()]))
            .wrap(Wrap { trim: false })
            .block(Block::bordered().border_style(FAINT).title(format!(" sample at step {step} ")))
    }
}

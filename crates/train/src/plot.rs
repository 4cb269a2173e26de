//! `loss.svg`.

use crate::Curves;
use crate::data::Objective;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 400.0;
const MARGIN: f64 = 56.0;
const POINTS: usize = 600;
const SERIES: [(&str, &str); 2] = [("training", "#0072b2"), ("held out", "#d55e00")];

/// A round distance between marks, which cuts `span` into at most 6 parts.
fn spacing(span: f64) -> f64 {
    let power = 10f64.powf((span / 6.0).log10().floor());
    [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|each| span / each <= 6.0).unwrap_or(10.0 * power)
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
}

pub fn svg(curves: &Curves, steps: u64, objective: Objective) -> String {
    let series = curves.thinned(POINTS);
    let losses = || series.iter().flatten().map(|&(_, loss)| loss);
    let (low, high) = (losses().reduce(f64::min).unwrap_or(0.0), losses().fold(0.0, f64::max));
    let each = spacing((high - low).max(high * 0.01).max(1e-6));
    let (low, marks) = ((low / each).floor() * each, (high / each).floor() - (low / each).floor() + 1.0);
    let x = |step: f64| MARGIN + step / steps as f64 * (WIDTH - 2.0 * MARGIN);
    let y = |loss: f64| HEIGHT - MARGIN - (loss - low) / (marks * each) * (HEIGHT - 2.0 * MARGIN);

    let title = if objective == Objective::Sft { "loss, in nats a token".into() } else { format!("{objective} loss") };
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(MARGIN, MARGIN - 20.0, "start", "black", &title),
        text(WIDTH / 2.0, HEIGHT - 14.0, "middle", "black", "step"),
    ];
    let decimals = -each.log10().floor() as usize;
    for loss in (0..=marks as u32).map(|mark| low + f64::from(mark) * each) {
        lines.push(format!(r#"<path d="M{MARGIN} {:.1}H{}" stroke="gainsboro"/>"#, y(loss), WIDTH - MARGIN));
        lines.push(text(MARGIN - 8.0, y(loss) + 4.0, "end", "dimgray", &format!("{loss:.decimals$}")));
    }
    for step in (0..=steps).step_by(spacing(steps as f64).max(1.0) as usize) {
        lines.push(text(x(step as f64), HEIGHT - MARGIN + 20.0, "middle", "dimgray", &step.to_string()));
    }
    for ((points, (name, colour)), left) in series.iter().zip(SERIES).zip([WIDTH - 200.0, WIDTH - 120.0]) {
        // The first point is there twice, so that a lone one shows as a dot.
        let Some(first) = points.first() else { continue };
        let at = |&(step, loss): &(f64, f64)| format!("{:.1},{:.1}", x(step), y(loss));
        let points = [first].into_iter().chain(points).map(at).collect::<Vec<_>>().join(" ");
        let style = r#"fill="none" stroke-width="2" stroke-linecap="round" stroke-linejoin="round""#;
        lines.push(format!(r#"<polyline points="{points}" stroke="{colour}" {style}/>"#));
        lines.push(text(left, MARGIN - 20.0, "start", colour, name));
    }
    lines.join("\n") + "\n</svg>\n"
}

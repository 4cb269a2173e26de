//! Resizing, to the same bytes as torchvision's with antialiasing, which transformers' processors use.
//!
//! The width changes first and then the height. Each pass has weights in fixed point, and rounds to bytes.

use std::f64::consts::PI;

use image::RgbImage;

#[derive(Clone, Copy, Debug)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match (self, distance.abs()) {
            (_, x) if x >= self.radius() => 0.0,
            (Self::Bilinear, x) => 1.0 - x,
            (Self::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// For each output along one axis, its first input and the weights from there on.
struct Pass {
    taps: Vec<(usize, Vec<i32>)>,
    /// After the weights' point: the most that keep them in 16 bits.
    bits: u32,
}

impl Pass {
    fn new(filter: Filter, inputs: usize, outputs: usize) -> Self {
        let step = inputs as f64 / outputs as f64;
        let stretch = step.max(1.0);
        let reach = filter.radius() * stretch;
        let exact = |output: usize| {
            let centre = (output as f64 + 0.5) * step;
            let near = (centre - reach + 0.5) as usize..inputs.min((centre + reach + 0.5) as usize);
            let weights: Vec<_> = near.clone().map(|at| filter.at((at as f64 - centre + 0.5) / stretch)).collect();
            let total: f64 = weights.iter().sum();
            (near.start, weights.iter().map(|weight| weight / total).collect::<Vec<_>>())
        };
        let exact: Vec<_> = (0..outputs).map(exact).collect();
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round() as i32;
        let largest = exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let bits = (1..22).find(|&bits| fixed(largest, bits + 1) >= 1 << 15).unwrap_or(22);
        let taps = exact.iter().map(|(first, weights)| (*first, weights.iter().map(|&it| fixed(it, bits)).collect()));
        Self { taps: taps.collect(), bits }
    }

    fn byte(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.bits - 1))) >> self.bits).clamp(0, 255) as u8
    }
}

pub fn resize(mut image: RgbImage, [height, width]: [usize; 2], filter: Filter) -> RgbImage {
    let (old_height, old_width) = (image.height() as usize, image.width() as usize);
    if width != old_width {
        let (pass, mut out) = (Pass::new(filter, old_width, width), RgbImage::new(width as u32, image.height()));
        for (line, out) in image.chunks(3 * old_width).zip(out.chunks_mut(3 * width)) {
            for ((first, weights), out) in pass.taps.iter().zip(out.as_chunks_mut::<3>().0) {
                let mut sums = [0; 3];
                for (&[red, green, blue], weight) in line.as_chunks::<3>().0[*first..].iter().zip(weights) {
                    sums[0] += i32::from(red) * weight;
                    sums[1] += i32::from(green) * weight;
                    sums[2] += i32::from(blue) * weight;
                }
                *out = sums.map(|sum| pass.byte(sum));
            }
        }
        image = out;
    }
    if height != old_height {
        let (pass, mut out) = (Pass::new(filter, old_height, height), RgbImage::new(width as u32, height as u32));
        let mut sums = vec![0; 3 * width];
        for ((first, weights), out) in pass.taps.iter().zip(out.chunks_mut(3 * width)) {
            sums.fill(0);
            for (line, weight) in image.chunks(3 * width).skip(*first).zip(weights) {
                sums.iter_mut().zip(line).for_each(|(sum, &level)| *sum += i32::from(level) * weight);
            }
            out.iter_mut().zip(&sums).for_each(|(out, &sum)| *out = pass.byte(sum));
        }
        image = out;
    }
    image
}

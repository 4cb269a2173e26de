//! An image's file, as people have them. Its header is read at once, and its pixels only when they are needed.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};
use sha2::{Digest, Sha256};

/// Of one image: 8,192 by 8,192, which is more than a phone's 50 megapixels.
pub const MAX_PIXELS: u64 = 1 << 26;
const MAX_SIDE: u32 = u16::MAX as u32;
const MAX_FILE_BYTES: u64 = 256 << 20;

/// How many files are remembered to have decoded.
const MAX_SOUND: usize = 4096;

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

/// An error's text says what is wrong with the image, and not which image it is.
type Result<T> = std::result::Result<T, String>;

/// Cloning shares the bytes.
#[derive(Clone)]
pub struct Image(Arc<File>);

struct File {
    bytes: Vec<u8>,
    digest: [u8; 32],
    format: ImageFormat,
    orientation: Orientation,
    /// The height and the width, once it is upright.
    size: [usize; 2],
}

impl Image {
    /// The bytes say what the format is, and no name or media type does.
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        let Some(format) = image::guess_format(&bytes).ok().filter(|format| FORMATS.contains(format)) else {
            return Err("the image is not a PNG, JPEG, WebP or GIF file; save it as one".into());
        };
        let mut decoder = decoder(&bytes, format).map_err(damaged)?;
        let (width, height) = decoder.dimensions();
        if u64::from(width) * u64::from(height) > MAX_PIXELS || width.max(height) > MAX_SIDE {
            let limits = format!("the limits are {MAX_PIXELS} in all and {MAX_SIDE} on a side");
            return Err(format!("the image is {width} by {height} pixels, and {limits}; make it smaller"));
        } else if width.min(height) == 0 {
            return Err(damaged("it has no pixels"));
        }
        // As in viewers, damaged metadata does not hide sound pixels.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        drop(decoder);
        let is_sideways = orientation.to_exif() > 4;
        let size = if is_sideways { [width, height] } else { [height, width] }.map(|side| side as usize);
        Ok(Self(Arc::new(File { digest: Sha256::digest(&bytes).into(), bytes, format, orientation, size })))
    }

    /// An error names the file.
    pub fn open(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            let file = std::fs::File::open(path).map_err(|error| format!("{error}; give the path of an image"))?;
            file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
            if bytes.len() as u64 > MAX_FILE_BYTES {
                return Err(format!("the file is past the limit of {} MiB; make it smaller", MAX_FILE_BYTES >> 20));
            }
            Self::new(bytes).and_then(|image| image.check().map(|()| image))
        };
        read().map_err(|problem| format!("{}: {problem}", path.display()))
    }

    /// A data URL, or its base64 alone.
    pub fn from_data(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
            let parts = text.split_once(',').filter(|(kind, _)| kind.to_ascii_lowercase().ends_with(";base64"));
            let (_, data) = parts.ok_or("a data URL must start like `data:image/png;base64,`")?;
            return Self::new(base64(data).ok_or("the image's data is not base64")?);
        }
        // A path can be base64 too, but is never that of a header.
        match base64(text).filter(|bytes| image::guess_format(bytes).is_ok() || text.len() > 4096) {
            Some(bytes) => Self::new(bytes),
            None => Err("Soliton fetches no URL and opens no path; send the image as a data URL, or as base64".into()),
        }
    }

    pub fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.0.format.to_mime_type(), BASE64_STANDARD.encode(&self.0.bytes))
    }

    /// The height and the width, once it is upright.
    pub fn size(&self) -> [usize; 2] {
        self.0.size
    }

    pub(super) fn digest(&self) -> &[u8; 32] {
        &self.0.digest
    }

    /// Whether it decodes. A conversation sends its images again in each turn, so the answer is remembered.
    pub fn check(&self) -> Result<()> {
        static SOUND: Mutex<BTreeSet<[u8; 32]>> = Mutex::new(BTreeSet::new());
        let sound = || SOUND.lock().unwrap_or_else(PoisonError::into_inner);
        if !sound().contains(self.digest()) {
            self.with_decoded(drop)?;
            let mut sound = sound();
            if sound.len() >= MAX_SOUND {
                sound.clear();
            }
            sound.insert(self.0.digest);
        }
        Ok(())
    }

    /// Upright, over white, and in 8 bits. Of an animation, this is the first frame.
    pub fn rgb(&self) -> Result<RgbImage> {
        self.with_decoded(|decoded| {
            let mut flat = DynamicImage::from(over_white(decoded));
            flat.apply_orientation(self.0.orientation);
            flat.into_rgb8()
        })
    }

    /// A small file can take half a gigabyte, so one is decoded at a time.
    fn with_decoded<T>(&self, finish: impl FnOnce(DynamicImage) -> T) -> Result<T> {
        static TURN: Mutex<()> = Mutex::new(());
        let File { bytes, format, .. } = &*self.0;
        if *format == ImageFormat::Jpeg && !jpeg_ends(bytes) {
            return Err(damaged("it ends too soon"));
        }
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        decoder(bytes, *format).and_then(DynamicImage::from_decoder).map(finish).map_err(damaged)
    }
}

fn decoder(bytes: &[u8], format: ImageFormat) -> std::result::Result<impl ImageDecoder, ImageError> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    // It bounds what a decoder takes beside the pixels.
    reader.limits(Limits::default());
    reader.into_decoder()
}

fn damaged(reason: impl fmt::Display) -> String {
    let reason = reason.to_string().replace(char::is_control, " ");
    format!("the image is damaged ({:.160}); save or copy it again", reason.trim())
}

/// Either alphabet, with or without line breaks and padding.
fn base64(text: &str) -> Option<Vec<u8>> {
    let digits = text.trim_end_matches(|it: char| it == '=' || it.is_ascii_whitespace()).split_ascii_whitespace();
    let digits: String = digits.collect();
    BASE64_STANDARD_NO_PAD.decode(&digits).or_else(|_| BASE64_URL_SAFE_NO_PAD.decode(&digits)).ok()
}

/// Whether an end marker follows the first scan. The decoder would make grey of what a cut file lacks. A thumbnail has
/// an end of its own, so segments are skipped whole.
fn jpeg_ends(mut rest: &[u8]) -> bool {
    loop {
        rest = match *rest {
            [0xFF, 0xDA, ..] => return rest.windows(2).rev().any(|marker| marker == [0xFF, 0xD9]),
            [0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ref more @ ..] => more,
            [] => return false,
        }
    }
}

fn over_white(decoded: DynamicImage) -> RgbImage {
    if !decoded.has_alpha() {
        return decoded.into_rgb8();
    }
    RgbImage::from_fn(decoded.width(), decoded.height(), |x, y| {
        let [red, green, blue, alpha] = decoded.get_pixel(x, y).0.map(u32::from);
        [red, green, blue].map(|level| ((level * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [height, width] = self.size();
        write!(f, "{:?} of {width} by {height}", self.0.format)
    }
}
